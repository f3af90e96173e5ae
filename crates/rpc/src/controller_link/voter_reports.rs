//! Asks each voter about itself, over the connection that carries the heartbeats.

use std::time::Duration;

use futures_util::future::join_all;
use highwater_metadata::NodeId;
use highwater_metadata::query::VoterReport;
use tokio::time::timeout;

use super::ControllerLink;
use crate::controller::v1::DescribeVoterRequest;
use crate::json;

impl ControllerLink {
    /// Returns every voter, with its report if that arrives within `limit`.
    pub async fn describe_voters(&self, limit: Duration) -> Vec<(NodeId, Option<VoterReport>)> {
        let link = &*self.link;
        let mut asking = Vec::new();
        for (voter, client) in link.contacts.clients() {
            let report = async move {
                let response = client?.describe_voter(DescribeVoterRequest { identity: link.identity() }).await.ok()?;
                json::decode(&link.env, response.into_inner().report?).await.ok()
            };
            asking.push(async move { (voter, timeout(limit, report).await.ok().flatten()) });
        }
        join_all(asking).await
    }
}
