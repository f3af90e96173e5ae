//! Keeps one heartbeat task for each voter as the voters change, and looks for others when none of them is active.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::NodeId;
use tokio::time::{sleep, timeout};
use tokio_util::sync::DropGuard;

use super::{Link, heartbeat};
use crate::controller::v1::DescribeVotersRequest;

/// An ordinary election takes less time than this.
const SEARCH_INTERVAL: Duration = Duration::from_secs(1);

pub(super) async fn follow(link: Arc<Link>) {
    let mut sets = link.config.voters.subscribe();
    let mut tasks: BTreeMap<NodeId, DropGuard> = BTreeMap::new();
    loop {
        let set = sets.borrow_and_update().clone();
        for (voter, ending) in tasks.extract_if(.., |voter, _| !set.voters.contains_key(voter)) {
            drop(ending);
            link.set_active(voter, None);
            link.contacts.remove(voter);
        }
        for &voter in set.voters.keys() {
            tasks.entry(voter).or_insert_with(|| {
                let ended = link.env.stopped.child_token();
                link.contacts.add(voter);
                link.env.spawn(heartbeat::run(link.clone(), voter, ended.clone()));
                ended.drop_guard()
            });
        }
        _ = sets.changed().await;
    }
}

/// The voters that this broker knows may all have been replaced while it was down or cut off.
pub(super) async fn search(link: Arc<Link>) {
    let mut controllers = link.controllers.subscribe();
    loop {
        // A controller that has vanished without closing its connection still counts as active, but is silent.
        let is_silent = |voter| link.contacts.silent_voters(link.config.heartbeat_interval).contains(&voter);
        let active = controllers.borrow_and_update().active().map(|controller| controller.voter);
        if active.is_some_and(|voter| !is_silent(voter)) {
            _ = timeout(SEARCH_INTERVAL * 5, controllers.changed()).await;
            continue;
        }
        sleep(SEARCH_INTERVAL).await;
        let active = controllers.borrow().active().map(|controller| controller.voter);
        if active.is_none_or(is_silent) {
            link.config.voters.refresh(&link.env, &link.config.credentials, &DescribeVotersRequest::default()).await;
        }
    }
}
