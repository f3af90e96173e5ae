//! Polls the quorum and the groups. That can take seconds, so it runs in the background while a page is open.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::join_all;
use highwater_client::Admin;
use highwater_client::admin::GroupListing;
use highwater_metadata::Timestamp;
use highwater_security::Credentials;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use crate::CLIENT_ID;
use crate::picture::{Group, PolledState, Voter};

const TIMEOUT: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(500);
const LISTED_GROUPS: usize = 20;
/// This covers several Raft heartbeats.
const VOTER_SILENCE_MS: i64 = 2000;

pub(crate) struct BackgroundPoller {
    credentials: Credentials,
    /// A client that begins at the broker with this address.
    admin: Mutex<Option<(String, Admin)>>,
    latest: Mutex<PolledState>,
    /// The two polls have a permit each, so that a dead coordinator does not delay the quorum's status.
    turns: [Arc<Semaphore>; 2],
}

impl BackgroundPoller {
    pub fn new(credentials: Credentials) -> Arc<Self> {
        let turns = [(); 2].map(|()| Arc::new(Semaphore::new(1)));
        Arc::new(Self { credentials, admin: Mutex::default(), latest: Mutex::default(), turns })
    }

    /// Returns the latest state, and starts a refresh from the broker at `source`. Any other broker might be isolated.
    pub fn latest(self: &Arc<Self>, source: &str) -> PolledState {
        let mut admin = self.admin.lock();
        *admin = admin.take().filter(|(address, _)| address == source).or_else(|| {
            let builder = Admin::builder(source).client_id(CLIENT_ID).api_timeout(TIMEOUT).request_timeout(TIMEOUT / 2);
            Some((source.to_owned(), builder.credentials(self.credentials.clone()).build().ok()?))
        });
        if let (Some((_, admin)), [quorum, groups]) = (&*admin, &self.turns) {
            in_turn(quorum, self.clone().ask_about_quorum(admin.clone()));
            in_turn(groups, self.clone().ask_about_groups(admin.clone()));
        }
        self.latest.lock().clone()
    }

    async fn ask_about_quorum(self: Arc<Self>, admin: Admin) {
        let described = admin.describe_quorum().await;
        let mut latest = self.latest.lock();
        let now = Timestamp::from(SystemTime::now());
        latest.quorum = Some(described.is_ok());
        if let Ok(quorum) = described {
            let voters = quorum.voters.iter().map(|voter| {
                let is_recent = voter.last_heard.is_some_and(|heard| now.0.saturating_sub(heard) < VOTER_SILENCE_MS);
                Voter { id: voter.id, heard: is_recent || quorum.leader == Some(voter.id) }
            });
            latest.voters = voters.collect();
        }
    }

    async fn ask_about_groups(self: Arc<Self>, admin: Admin) {
        let Ok(listed) = admin.list_groups().await else { return self.latest.lock().groups_stale = true };
        let asking: Vec<_> = listed.iter().take(LISTED_GROUPS).map(|group| Self::describe(&admin, group)).collect();
        let groups = join_all(asking).await;
        let mut latest = self.latest.lock();
        latest.groups = groups;
        latest.group_count = listed.len();
        latest.groups_stale = false;
    }

    async fn describe(admin: &Admin, listing: &GroupListing) -> Group {
        let described = admin.describe_group(&listing.id).await.ok();
        let lags = described.iter().flat_map(|group| &group.offsets).filter_map(|offset| offset.lag());
        Group {
            id: listing.id.clone(),
            state: listing.state.clone(),
            members: described.as_ref().map(|group| group.members.len()),
            lag: lags.reduce(i64::saturating_add),
        }
    }
}

fn in_turn(turns: &Arc<Semaphore>, work: impl Future<Output = ()> + Send + 'static) {
    if let Ok(turn) = turns.clone().try_acquire_owned() {
        tokio::spawn(async move {
            work.await;
            sleep(PAUSE).await;
            drop(turn);
        });
    }
}
