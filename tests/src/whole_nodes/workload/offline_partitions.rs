//! The operator of a run beyond the promise, who forces elections and looks up which of them may have lost records.

use std::sync::Arc;

use highwater_client::TopicPartition;
use highwater_client::admin::Election;
use highwater_client::inspect::Inspector;
use highwater_metadata::query::EventsQuery;
use highwater_metadata::{Change, Event, Subject};
use tokio::time::sleep;
use tracing::info;

use super::{Client, Context, RETRY_PAUSE};
use crate::whole_nodes::faults::Losses;
use crate::whole_nodes::millis;

/// From time to time, forces an election in each partition that has no leader.
pub async fn force_elections(mut client: Client) {
    let admin = client.admin();
    loop {
        sleep(millis(&mut client.random, 4000..15_000)).await;
        let mut offline = Vec::new();
        for topic in admin.list_topics().await.unwrap_or_default() {
            let leaderless = topic.partitions.iter().filter(|each| each.leader.is_none());
            offline.extend(leaderless.map(|each| TopicPartition::new(topic.name.as_str(), each.partition)));
        }
        if !offline.is_empty() {
            info!("the operator forces elections in {offline:?}");
            _ = admin.elect_leaders(Election::Unclean, &offline).await;
        }
    }
}

/// Returns the partitions for which the cluster's events have an election that explains a loss in this run.
pub async fn reported_losses(context: Arc<Context>) -> Vec<TopicPartition> {
    let inspector = Inspector::new(&Client::checker(context.clone()).admin());
    let page = loop {
        match inspector.events(EventsQuery::default()).await {
            Ok(page) => break page,
            Err(_) => sleep(RETRY_PAUSE).await,
        }
    };
    let may_have_lost_tails = context.plan.losses == Losses::DisksAndTails;
    let explained = |event: &Arc<Event>| match (&event.subject, &event.change) {
        (Subject::Partition { topic, index }, Change::Partition { election: Some(election), .. })
            if election.is_unclean() || (may_have_lost_tails && !election.logs().is_empty()) =>
        {
            Some(TopicPartition::new(&**topic, *index))
        }
        _ => None,
    };
    page.events.iter().filter_map(explained).collect()
}
