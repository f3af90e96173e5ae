//! Keeps metadata that has gone back away from the broker.
//!
//! The data directory records the last entry that the broker was given, and every whole image is held against that. A
//! deposed controller may also show an old image or an old term, so those count only if a majority still follows it.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use highwater_metadata::directory::{DataDirectory, read_versioned, write_versioned};
use highwater_metadata::protocol::{AdminRequest, QuorumStatus, Reply, Request};
use highwater_metadata::{Descent, EntryId, Image, Position};
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::{Claim, Link, LinkError};
use crate::controller::v1::{DecideRequest, DescribeQuorumRequest};
use crate::json::{self, aside};

const FILE: &str = "applied-metadata.json";
const VERSION: u32 = 1;
/// Keeps the file's fsync out of a failover, and lets a burst of entries share one.
const SAVE_DELAY: Duration = Duration::from_millis(100);
const SAVE_RETRY_PAUSE: Duration = Duration::from_secs(1);
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Continuity {
    file: PathBuf,
    /// What the file held when this process started.
    inherited: Option<EntryId>,
    /// The position in the file. The lock is held while the file is written.
    saved: Mutex<Position>,
    shown: AtomicBool,
}

impl Continuity {
    pub fn open(directory: &DataDirectory) -> Self {
        let file = directory.path().join(FILE);
        let inherited: Option<EntryId> = read_versioned(&file, VERSION).unwrap_or_else(|error| {
            warn!("going on without {FILE}: {error}");
            None
        });
        let saved = Mutex::new(inherited.map(|entry| entry.position).unwrap_or_default());
        Self { file, inherited, saved, shown: AtomicBool::new(false) }
    }

    pub fn is_shown(&self) -> bool {
        self.shown.load(Ordering::SeqCst)
    }

    fn save(&self, entry: EntryId) -> io::Result<()> {
        let mut saved = self.saved.lock().unwrap_or_else(PoisonError::into_inner);
        if entry.position > *saved {
            write_versioned(&self.file, VERSION, &entry)?;
            *saved = entry.position;
        }
        Ok(())
    }

    fn rolled_back(&self, evidence: String) -> LinkError {
        LinkError::RolledBack { evidence, file: self.file.clone() }
    }
}

/// Whether a whole image from this voter may be published. One that only lags may not, and is no error.
pub(super) async fn admit(link: &Link, claim: &Claim, image: &Image) -> Result<bool, LinkError> {
    let continuity = &link.continuity;
    let published = link.images.borrow().entry_id();
    let Some(known) = published.or(continuity.inherited) else { return Ok(true) };
    let applied = known.position.0;
    match image.descent_from(known) {
        Descent::Includes if published.is_none() => continuity.shown.store(true, Ordering::SeqCst),
        Descent::Includes => {}
        Descent::Unknown => continuity.shown.store(false, Ordering::SeqCst),
        Descent::Diverged => {
            let evidence =
                format!("their log lacks entry {applied} of term {}, which this broker has applied", known.term);
            return Err(continuity.rolled_back(evidence));
        }
        Descent::Behind => {
            return match confirmed_position(link, claim.clone()).await {
                Some(Position(end)) if end < applied => {
                    let evidence =
                        format!("their log ends at entry {end}, and this broker has applied entry {applied}");
                    Err(continuity.rolled_back(evidence))
                }
                _ => Ok(false),
            };
        }
    }
    Ok(true)
}

/// The end of the committed log, if the voter can show that it still leads. It shows that for any request that changes
/// nothing.
async fn confirmed_position(link: &Link, mut claim: Claim) -> Option<Position> {
    let nothing = Request::Admin { request: AdminRequest::DeleteTopics(Vec::new()), validate_only: true };
    let request = DecideRequest { identity: link.identity(), request: json::encode(&nothing) };
    let response = timeout(CONFIRMATION_TIMEOUT, claim.client.decide(request)).await.ok()?.ok()?.into_inner();
    let reply: Reply = json::decode(response.reply?).await.ok()?;
    (!matches!(reply, Reply::Refused(_))).then_some(Position(response.position))
}

/// For a voter that claims an earlier leadership than the latest. The link follows no such voter, so it would never see
/// its image. A voter describes the quorum only after a majority has confirmed its leadership.
pub(super) async fn check_term(link: Arc<Link>, mut claim: Claim) {
    let latest = link.claims.borrow().latest;
    let request = DescribeQuorumRequest { identity: link.identity() };
    if let Ok(Ok(response)) = timeout(CONFIRMATION_TIMEOUT, claim.client.describe_quorum(request)).await
        && let Some(status) = response.into_inner().status
        && let Ok(QuorumStatus { term, leader, .. }) = json::decode(status).await
        && (term, leader) < latest
    {
        let (latest_term, latest_leader) = latest;
        let evidence = format!(
            "controller {leader} leads in term {term}, and this broker has followed controller {latest_leader} in term \
             {latest_term}"
        );
        save_and_fail(&link, link.continuity.rolled_back(evidence)).await;
    }
}

/// Keeps the file up to date. A full disk only makes it late.
pub(super) async fn save_applied(link: Arc<Link>) {
    let mut images = link.images.subscribe();
    loop {
        let Some(entry) = images.borrow_and_update().entry_id() else {
            _ = images.changed().await;
            continue;
        };
        sleep(SAVE_DELAY).await;
        while !may_save(&link, entry) {
            sleep(SAVE_DELAY).await;
        }
        let saver = link.clone();
        match aside(move || saver.continuity.save(entry)).await {
            Ok(()) => _ = images.changed().await,
            Err(error) => {
                debug!("cannot write {FILE}: {error}");
                sleep(SAVE_RETRY_PAUSE).await;
            }
        }
    }
}

/// Brings the file up to date at once. It blocks.
pub(super) fn save_latest(link: &Link) {
    let entry = link.images.borrow().entry_id();
    if let Some(entry) = entry.filter(|entry| may_save(link, *entry))
        && let Err(error) = link.continuity.save(entry)
    {
        warn!("cannot write {FILE}: {error}");
    }
}

/// Saves first, so that a restart comes to the same conclusion.
pub(super) async fn save_and_fail(link: &Arc<Link>, error: LinkError) {
    let saver = link.clone();
    aside(move || save_latest(&saver)).await;
    link.fail(error);
}

/// The next start takes the directory to be in line with the saved entry. If the entry's descent is not shown, that is
/// true only once the broker has applied it.
fn may_save(link: &Link, entry: EntryId) -> bool {
    link.continuity.is_shown() || *link.applied.borrow() >= entry.position
}
