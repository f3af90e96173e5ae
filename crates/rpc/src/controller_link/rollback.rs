//! Detects that the controllers' metadata was rolled back, as by a restore from backup, before the broker applies it.
//!
//! The data directory records the last metadata entry that the broker received, and every full image is checked against
//! it. A deposed controller may also show an old image or an old term, so these count as evidence only if a majority
//! still follows that controller.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use highwater_env::directory::DataDirectory;
use highwater_env::fs::Fs;
use highwater_env::versioned::{read_versioned, write_versioned};
use highwater_metadata::protocol::{AdminRequest, QuorumStatus, Reply, Request};
use highwater_metadata::{Descent, EntryId, MetadataImage, MetadataOffset};
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::{ActiveController, Link, LinkError};
use crate::controller::v1::{DecideRequest, DescribeQuorumRequest};
use crate::json;

const FILE: &str = "applied-metadata.json";
const VERSION: u32 = 1;
/// The delay keeps the file's fsync out of a failover, and lets a burst of entries share one fsync.
const SAVE_DELAY: Duration = Duration::from_millis(100);
const SAVE_RETRY_PAUSE: Duration = Duration::from_secs(1);
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct RollbackDetector {
    file: PathBuf,
    /// The entry that the file held when this process started.
    inherited: Option<EntryId>,
    /// The position in the file. The lock is held while the file is written.
    saved: Mutex<MetadataOffset>,
    verified: AtomicBool,
}

impl RollbackDetector {
    pub fn open(directory: &DataDirectory) -> Self {
        let file = directory.path().join(FILE);
        let inherited: Option<EntryId> = read_versioned(directory.fs(), &file, VERSION).unwrap_or_else(|error| {
            warn!("going on without {FILE}: {error}");
            None
        });
        let saved = Mutex::new(inherited.map(|entry| entry.position).unwrap_or_default());
        Self { file, inherited, saved, verified: AtomicBool::new(false) }
    }

    pub fn is_verified(&self) -> bool {
        self.verified.load(Ordering::SeqCst)
    }

    fn save(&self, fs: &dyn Fs, entry: EntryId) -> io::Result<()> {
        let mut saved = self.saved.lock().unwrap_or_else(PoisonError::into_inner);
        if entry.position > *saved {
            write_versioned(fs, &self.file, VERSION, &entry)?;
            *saved = entry.position;
        }
        Ok(())
    }

    fn rolled_back(&self, evidence: String) -> LinkError {
        LinkError::RolledBack { evidence, file: self.file.clone() }
    }
}

/// Returns whether a full image from this controller may be published. An image that merely lags is not published, and
/// is not an error.
pub(super) async fn check_image(
    link: &Link,
    controller: &ActiveController,
    image: &MetadataImage,
) -> Result<bool, LinkError> {
    let rollback_detector = &link.rollback_detector;
    let published = link.images.borrow().entry_id();
    let Some(known) = published.or(rollback_detector.inherited) else { return Ok(true) };
    let applied = known.position.0;
    match image.descent_from(known) {
        Descent::Includes if published.is_none() => rollback_detector.verified.store(true, Ordering::SeqCst),
        Descent::Includes => {}
        Descent::Unknown => rollback_detector.verified.store(false, Ordering::SeqCst),
        Descent::Diverged => {
            let evidence =
                format!("their log lacks entry {applied} of term {}, which this broker has applied", known.term);
            return Err(rollback_detector.rolled_back(evidence));
        }
        Descent::Behind => {
            return match confirmed_position(link, controller.clone()).await {
                Some(MetadataOffset(end)) if end < applied => {
                    let evidence =
                        format!("their log ends at entry {end}, and this broker has applied entry {applied}");
                    Err(rollback_detector.rolled_back(evidence))
                }
                _ => Ok(false),
            };
        }
    }
    Ok(true)
}

/// Returns the end of the committed metadata log, if a majority confirms the controller's leadership. A request that
/// changes nothing triggers that confirmation.
async fn confirmed_position(link: &Link, mut controller: ActiveController) -> Option<MetadataOffset> {
    let nothing = Request::Admin { request: AdminRequest::DeleteTopics(Vec::new()), validate_only: true };
    let request = DecideRequest { identity: link.identity(), request: json::encode(&nothing) };
    let response = timeout(CONFIRMATION_TIMEOUT, controller.client.decide(request)).await.ok()?.ok()?.into_inner();
    let reply: Reply = json::decode(&link.env, response.reply?).await.ok()?;
    (!matches!(reply, Reply::Refused(_))).then_some(MetadataOffset(response.position))
}

/// Checks a voter that reports an older leadership than the latest known one. The link never fetches from such a voter,
/// so its image would not be checked. A voter describes the quorum only after a majority has confirmed its leadership.
pub(super) async fn check_term(link: Arc<Link>, mut controller: ActiveController) {
    let latest = link.controllers.borrow().latest;
    let request = DescribeQuorumRequest { identity: link.identity() };
    if let Ok(Ok(response)) = timeout(CONFIRMATION_TIMEOUT, controller.client.describe_quorum(request)).await
        && let Some(status) = response.into_inner().status
        && let Ok(QuorumStatus { term, leader, .. }) = json::decode(&link.env, status).await
        && (term, leader) < latest
    {
        let (latest_term, latest_leader) = latest;
        let evidence = format!(
            "controller {leader} leads in term {term}, and this broker has followed controller {latest_leader} in term \
             {latest_term}"
        );
        save_and_fail(&link, link.rollback_detector.rolled_back(evidence)).await;
    }
}

/// Keeps the file up to date. A full disk only delays the write.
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
        match link.env.blocking(move || saver.rollback_detector.save(&*saver.env.fs, entry)).await {
            Ok(()) => _ = images.changed().await,
            Err(error) => {
                debug!("cannot write {FILE}: {error}");
                sleep(SAVE_RETRY_PAUSE).await;
            }
        }
    }
}

/// Updates the file at once. This call blocks.
pub(super) fn save_latest(link: &Link) {
    let entry = link.images.borrow().entry_id();
    if let Some(entry) = entry.filter(|entry| may_save(link, *entry))
        && let Err(error) = link.rollback_detector.save(&*link.env.fs, entry)
    {
        warn!("cannot write {FILE}: {error}");
    }
}

/// Saves the latest entry and then fails the link, so that a restart detects the same rollback.
pub(super) async fn save_and_fail(link: &Arc<Link>, error: LinkError) {
    let saver = link.clone();
    link.env.blocking(move || save_latest(&saver)).await;
    link.fail(error);
}

/// Returns whether `entry` may be saved. The next start assumes that the data directory matches the saved entry. If the
/// entry is not known to descend from the previous one, that holds only after the broker has applied it.
fn may_save(link: &Link, entry: EntryId) -> bool {
    link.rollback_detector.is_verified() || *link.applied.borrow() >= entry.position
}
