//! The Controller view: what each voter says about itself.

use highwater_metadata::NodeId;
use highwater_metadata::query::{Answer, Query, VoterReport};
use serde::Serialize;

use super::{ViewChoice, ViewSource};

#[derive(Serialize)]
pub(super) struct ControllerView {
    /// The broker that has asked the voters.
    broker: NodeId,
    voters: Vec<(NodeId, Option<VoterReport>)>,
}

pub(super) async fn view(source: &ViewSource, choice: &ViewChoice) -> Option<ControllerView> {
    let Answer::Voters(voters) = source.ask(choice.broker, Query::Voters).await? else { return None };
    Some(ControllerView { broker: choice.broker, voters })
}
