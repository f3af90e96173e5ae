//! The broker's way to the controller, and the registration under which it speaks.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use highwater_metadata::protocol::{BrokerRequest, Reply, Request};
use highwater_metadata::{BrokerEpoch, NodeId};
use highwater_rpc::controller_link::{CallError, ControllerLink, ControllerResponse, LinkConfig};
use highwater_rpc::known_voters::KnownVoters;
use tokio::runtime::Handle;

/// Clones share one link and one registration.
#[derive(Clone)]
pub struct ControllerChannel {
    pub link: ControllerLink,
    pub voters: Arc<KnownVoters>,
    node_id: NodeId,
    /// This is set before any replica gets a role.
    registration: Arc<OnceLock<BrokerEpoch>>,
}

impl ControllerChannel {
    /// Starts to register and to send heartbeats, on `runtime`.
    pub fn start(config: LinkConfig, runtime: &Handle) -> Self {
        let voters = config.voters.clone();
        let node_id = config.registration.id;
        Self { link: ControllerLink::start(config, runtime), voters, node_id, registration: Arc::default() }
    }

    /// Waits until the controller has registered this broker. Later requests carry that registration.
    pub async fn wait_for_registration(&self) -> BrokerEpoch {
        let epoch = self.link.registered().await;
        *self.registration.get_or_init(|| epoch)
    }

    pub fn registration(&self) -> Option<BrokerEpoch> {
        self.registration.get().copied()
    }

    pub fn broker_epoch(&self) -> BrokerEpoch {
        self.registration().unwrap_or_default()
    }

    /// Sends a request under this broker's registration.
    pub async fn request(&self, request: BrokerRequest, timeout: Duration) -> Result<ControllerResponse, CallError> {
        self.link.call(Request::Broker { id: self.node_id, epoch: self.broker_epoch(), request }, timeout).await
    }

    /// Sends a request, and returns only whether the controller accepted it.
    pub async fn try_request(&self, request: BrokerRequest, timeout: Duration) -> bool {
        self.request(request, timeout).await.is_ok_and(|answer| !matches!(answer.reply, Reply::Refused(_)))
    }
}
