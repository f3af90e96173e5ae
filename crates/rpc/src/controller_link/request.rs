//! Sends requests to the active controller, with retries.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use highwater_metadata::MetadataOffset;
use highwater_metadata::protocol::{QuorumStatus, Reply, Request, RequestErrorKind};
use tokio::time::{sleep, timeout};

use super::{ActiveController, CallError, ControllerResponse, Link};
use crate::backoff::Backoff;
use crate::controller::v1::{DecideRequest, DescribeQuorumRequest};
use crate::json;

const RETRY_BACKOFF: Backoff = Backoff::doubling(Duration::from_millis(10), Duration::from_millis(100));

impl Link {
    pub(super) async fn decide(&self, request: &Request, limit: Duration) -> Result<ControllerResponse, CallError> {
        let request = &json::encode(request);
        // This counts the attempts that may have been applied, because no controller has rejected them.
        let open = &AtomicU32::new(0);
        let attempt = |mut controller: ActiveController| async move {
            open.fetch_add(1, Ordering::Relaxed);
            let request = DecideRequest { identity: self.identity(), request: request.clone() };
            let response = controller.client.decide(request).await.ok()?.into_inner();
            if let Some(reply) = response.reply {
                match json::decode(&self.env, reply).await.ok()? {
                    Reply::Refused(refusal) if refusal.kind == RequestErrorKind::NotYet => {}
                    reply => {
                        let repeated = open.load(Ordering::Relaxed) > 1;
                        return Some(ControllerResponse {
                            reply,
                            position: MetadataOffset(response.position),
                            repeated,
                        });
                    }
                }
            }
            open.fetch_sub(1, Ordering::Relaxed);
            None
        };
        let answer = self.retry(limit, attempt).await;
        answer.ok_or(if open.load(Ordering::Relaxed) == 0 { CallError::NotApplied } else { CallError::Unknown })
    }

    pub(super) async fn describe_quorum(&self, limit: Duration) -> Result<QuorumStatus, CallError> {
        let attempt = |mut controller: ActiveController| async move {
            let response = controller.client.describe_quorum(DescribeQuorumRequest { identity: self.identity() }).await;
            json::decode(&self.env, response.ok()?.into_inner().status?).await.ok()
        };
        self.retry(limit, attempt).await.ok_or(CallError::NotApplied)
    }

    /// Retries `attempt` at the active controller until it returns a value, the time is up or the link closes.
    async fn retry<T, F: Future<Output = Option<T>>>(
        &self,
        limit: Duration,
        attempt: impl Fn(ActiveController) -> F,
    ) -> Option<T> {
        let attempts = async {
            let mut backoff = RETRY_BACKOFF;
            loop {
                let delay = backoff.next_delay();
                let controller = self.active().await;
                let paced = async {
                    let outcome = attempt(controller.clone()).await;
                    if outcome.is_none() {
                        sleep(delay).await;
                    }
                    outcome
                };
                tokio::select! {
                    biased;
                    outcome = paced => if let Some(value) = outcome {
                        return value;
                    },
                    () = self.superseded(&controller) => {}
                }
            }
        };
        self.env.stopped.run_until_cancelled(timeout(limit, attempts)).await?.ok()
    }
}
