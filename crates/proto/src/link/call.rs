//! Requests to whichever controller is active.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use highwater_metadata::Position;
use highwater_metadata::protocol::{QuorumStatus, RefusalKind, Reply, Request};
use tokio::time::{sleep, timeout};

use super::{Answer, CallError, Claim, Link};
use crate::controller::v1::{DecideRequest, DescribeQuorumRequest};
use crate::json;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

impl Link {
    pub(super) async fn decide(&self, request: &Request, limit: Duration) -> Result<Answer, CallError> {
        let request = &json::encode(request);
        // The copies that were sent, and of which no controller has said that it did nothing.
        let open = &AtomicU32::new(0);
        let attempt = |mut claim: Claim| async move {
            open.fetch_add(1, Ordering::Relaxed);
            let request = DecideRequest { identity: self.identity(), request: request.clone() };
            let response = claim.client.decide(request).await.ok()?.into_inner();
            if let Some(reply) = response.reply {
                match json::decode(reply).await.ok()? {
                    Reply::Refused(refusal) if refusal.kind == RefusalKind::NotYet => {}
                    reply => {
                        let repeated = open.load(Ordering::Relaxed) > 1;
                        return Some(Answer { reply, position: Position(response.position), repeated });
                    }
                }
            }
            open.fetch_sub(1, Ordering::Relaxed);
            None
        };
        let answer = self.persist(limit, attempt).await;
        answer.ok_or(if open.load(Ordering::Relaxed) == 0 { CallError::NotApplied } else { CallError::Unknown })
    }

    pub(super) async fn describe_quorum(&self, limit: Duration) -> Result<QuorumStatus, CallError> {
        let attempt = |mut claim: Claim| async move {
            let response = claim.client.describe_quorum(DescribeQuorumRequest { identity: self.identity() }).await;
            json::decode(response.ok()?.into_inner().status?).await.ok()
        };
        self.persist(limit, attempt).await.ok_or(CallError::NotApplied)
    }

    /// Repeats an attempt at the active controller until it gives something, the time is up or the link closes.
    async fn persist<T, F: Future<Output = Option<T>>>(
        &self,
        limit: Duration,
        attempt: impl Fn(Claim) -> F,
    ) -> Option<T> {
        let attempts = async {
            let mut pause = FIRST_PAUSE;
            loop {
                let claim = self.active().await;
                let paced = async {
                    let outcome = attempt(claim.clone()).await;
                    if outcome.is_none() {
                        sleep(pause).await;
                    }
                    outcome
                };
                tokio::select! {
                    biased;
                    outcome = paced => if let Some(value) = outcome {
                        return value;
                    },
                    () = self.superseded(&claim) => {}
                }
                pause = (pause * 2).min(LONGEST_PAUSE);
            }
        };
        self.closed.run_until_cancelled(timeout(limit, attempts)).await?.ok()
    }
}
