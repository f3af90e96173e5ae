//! Puts request faults in force, and lets `on` fire any other fault from a relay.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use highwater_metadata::display::Seconds;
use kafka_protocol::messages::ApiKey;
use tokio::time::sleep;

use super::{Applied, Fault, Target};
use crate::client_relay::{
    Action, ArmedFault, Callback, ExchangeObserver, HeldRequest, Moment, RelayState, Release, RequestRule, api_name,
    error_name,
};
use crate::cluster::WeakCluster;
use crate::fault_history::FaultRecord;
use crate::values::millis;
use crate::{Cluster, Error};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

impl Cluster {
    /// Puts a request fault in force. A request goes to the oldest fault that wants it, and to no other.
    ///
    /// ```no_run
    /// # use highwater_lab::{ApiKey, Cluster, RequestRule};
    /// # async fn example(cluster: &Cluster) {
    /// let fault = cluster.arm(RequestRule::lose_reply(ApiKey::Produce).topic("orders"));
    /// assert!(fault.fired().await);
    /// # }
    /// ```
    pub fn arm(&self, rule: RequestRule) -> ArmedFault {
        self.relays().faults.arm(rule)
    }

    /// Returns a rule for [`arm`](Self::arm) that applies a fault, such as `kill leader:orders/0`, at the moment of a
    /// request. Roles are looked up at that moment. If the fault ends or pauses the broker that has the request, the
    /// client gets no answer from it.
    pub fn on(&self, api: ApiKey, moment: Moment, fault: &str) -> Result<RequestRule, Error> {
        let fault = Fault::parse(&fault.split_whitespace().collect::<Vec<_>>()).map_err(Error::Invalid)?;
        self.rule_that_fires(api, moment, fault)
    }

    /// Tells an observer of every request from now on.
    pub(crate) fn observe(&self, observer: Arc<dyn ExchangeObserver>) {
        self.relays().observers.write().push(observer);
    }

    /// Returns the latest faults that were applied or have fired, oldest first.
    pub(crate) fn fault_history(&self) -> Vec<FaultRecord> {
        self.relays().history.records()
    }

    pub(crate) fn relays(&self) -> &RelayState {
        &self.shared.client_relays.state
    }

    pub(super) fn apply_rule(&self, rule: RequestRule) -> Applied {
        let filter = &rule.filter;
        let api = api_name(filter.api);
        let mut requests = match filter.count {
            Some(1) => format!("the next {api} request"),
            Some(count) => format!("the next {count} {api} requests"),
            None => format!("every {api} request"),
        };
        requests.extend(filter.topic.iter().map(|topic| format!(" for {topic}")));
        requests.extend(filter.client.iter().map(|client| format!(" of client {}", client.escape_debug())));
        requests.extend((filter.skip > 0).then(|| format!(" (skipping {} first)", filter.skip)));
        let message = match &rule.action {
            Action::LoseReply => format!("will lose the reply to {requests}"),
            Action::Fail(error) => format!("will answer {requests} with {}", error_name(*error)),
            Action::Delay(delay) => format!("will delay the reply to {requests} by {}", Seconds(millis(*delay))),
            Action::Late(delay) => format!("will deliver {requests} {} after a close", Seconds(millis(*delay))),
            Action::Hold(moment, callback) => format!("will fire \"{}\" {moment} {requests}", callback.name),
        };
        Applied { nodes: Vec::new(), message, armed: Some(self.arm(rule)) }
    }

    pub(super) fn rule_that_fires(&self, api: ApiKey, moment: Moment, fault: Fault) -> Result<RequestRule, Error> {
        fault.check_ends().map_err(Error::Invalid)?;
        for target in fault.targets() {
            match target {
                Target::Node(id) => _ = self.node(*id)?,
                Target::Rack(name) => _ = self.in_rack(name)?,
                _ => {}
            }
        }
        let name = fault.to_string();
        let cluster = self.downgrade();
        let run = Arc::new(move |request| fire(cluster.clone(), fault.clone(), moment, request).boxed());
        Ok(RequestRule::new(api, Action::Hold(moment, Callback { name, run })))
    }
}

async fn fire(cluster: WeakCluster, fault: Fault, moment: Moment, request: HeldRequest) -> Result<Release, String> {
    let Some(cluster) = cluster.upgrade() else { return Ok(Release::Drop) };
    let broker = cluster.node(request.broker).map_err(|error| error.to_string())?;
    let process = broker.pid();
    if let Err(error) = cluster.apply(&fault).await {
        let message = format!("could not be applied: {error}");
        cluster.relays().history.add(FaultRecord::new(Instant::now(), fault.to_string(), message, Vec::new()));
        return Err(error.to_string());
    }
    // The relay may have the answer already. To the client, the fault has come before the broker could send it.
    while moment == Moment::After && broker.is_paused() {
        sleep(POLL_INTERVAL).await;
    }
    Ok(if broker.pid() == process { Release::Continue } else { Release::Drop })
}
