//! openraft's state machine. It applies committed entries to the metadata image, and builds and installs snapshots.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use highwater_env::Env;
use highwater_env::directory::{DataDirectory, DirectoryError};
use highwater_metadata::{Json, MetadataImage, MetadataOffset};
use highwater_rpc::controller::v1::Identity;
use highwater_rpc::json;
use highwater_rpc::raft::v1::{self as proto, Decision};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::SnapshotMetaOf;
use openraft::{EntryPayload, RaftSnapshotBuilder};
use tokio::sync::watch;
use tokio::time::sleep;

use super::codec::{write_id, write_membership};
use super::snapshot::{self, Snapshot, SnapshotFile};
use super::{LogId, StoredMembership, Types, folder};
use crate::applied::AppliedState;
use crate::error::{ControllerError, Failure, is_damage, is_shortage};

const SHORTAGE_PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct StateMachine {
    applied: Option<LogId>,
    membership: StoredMembership,
    committed: watch::Sender<AppliedState>,
    directory: Arc<DataDirectory>,
    files: Arc<Files>,
}

struct Files {
    env: Env,
    folder: PathBuf,
    snapshot: Arc<SnapshotFile>,
    failure: Failure,
}

pub(crate) struct SnapshotBuilder {
    /// Every field of the snapshot except the image.
    contents: proto::Snapshot,
    image: Arc<MetadataImage>,
    files: Arc<Files>,
}

/// The number of entries that are kept after a snapshot, both for brokers and for lagging voters.
pub(super) const ENTRIES_KEPT: usize = 8;

impl StateMachine {
    /// Starts from the snapshot, if there is one.
    pub(super) async fn open(
        env: Env,
        snapshot: Arc<SnapshotFile>,
        directory: Arc<DataDirectory>,
        committed: watch::Sender<AppliedState>,
        failure: Failure,
    ) -> io::Result<Self> {
        let files = Files { env, folder: directory.path().join(folder::FOLDER), snapshot, failure };
        let mut machine = Self {
            applied: None,
            membership: StoredMembership::default(),
            committed,
            directory,
            files: Arc::new(files),
        };
        machine.committed.send_replace(AppliedState::default());
        if let Some(snapshot) = machine.get_current_snapshot().await? {
            let committed = machine.unpack(&snapshot).await?;
            machine.adopt(snapshot.meta, committed);
        }
        Ok(machine)
    }

    async fn apply_decision(&self, position: MetadataOffset, decision: Decision) -> io::Result<()> {
        self.save_identity(decision.founding.as_ref()).await?;
        let before = self.committed.borrow().image.clone();
        let image = json::apply(&self.files.env, &before, position, decision.entry.clone()).await;
        let image = image.map_err(|error| self.files.fail(unreadable(&format!("entry {}", position.0), &error)))?;
        self.committed.send_modify(|committed| committed.advance(image, decision));
        Ok(())
    }

    async fn unpack(&self, snapshot: &Snapshot) -> io::Result<AppliedState> {
        let file = snapshot.snapshot.clone();
        let unpacked = self.files.env.blocking(move || {
            let contents = snapshot::decode(file)?;
            let image =
                MetadataImage::from_json(&contents.image).map_err(|error| unreadable("the snapshot", &error))?;
            Ok(AppliedState::from_snapshot(Arc::new(image), contents.identity))
        });
        let committed = unpacked.await.map_err(|error| self.files.fail(error))?;
        self.save_identity(committed.identity.as_ref()).await?;
        Ok(committed)
    }

    fn builder(&self) -> SnapshotBuilder {
        let committed = self.committed.borrow();
        let contents = proto::Snapshot {
            last: self.applied.map(write_id),
            membership_id: self.membership.log_id().map(write_id),
            membership: Some(write_membership(self.membership.membership())),
            identity: committed.identity.clone(),
            image: Bytes::new(),
        };
        SnapshotBuilder { contents, image: committed.image.clone(), files: self.files.clone() }
    }

    fn adopt(&mut self, meta: SnapshotMetaOf<Types>, committed: AppliedState) {
        self.applied = meta.last_log_id;
        self.membership = meta.last_membership;
        self.committed.send_replace(committed);
    }

    async fn save_identity(&self, identity: Option<&Identity>) -> io::Result<()> {
        let Some(identity) = identity else { return Ok(()) };
        identity.save_to(&self.files.env, &self.directory).await.map_err(|error| match error {
            DirectoryError::Unusable { source, .. } => self.files.fail(source),
            mismatch => self.files.failure.report(ControllerError::Directory(mismatch.into())),
        })
    }
}

impl Files {
    fn fail(&self, error: io::Error) -> io::Error {
        self.failure.report(ControllerError::storage(&self.folder, error))
    }

    async fn save(&self, snapshot: Snapshot) -> io::Result<()> {
        let file = self.snapshot.clone();
        self.env.blocking(move || file.write(&snapshot)).await
    }
}

impl SnapshotBuilder {
    async fn encode(&self) -> Snapshot {
        let contents = self.contents.clone();
        let image = self.image.clone();
        let encode = move || snapshot::encode(&proto::Snapshot { image: json::encode(&*image), ..contents });
        self.files.env.blocking(encode).await
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = Bytes;
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok((self.applied, self.membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            match entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Membership(new) => self.membership = StoredMembership::new(Some(entry.log_id), new),
                EntryPayload::Normal(decision) => {
                    self.apply_decision(MetadataOffset(entry.log_id.index), decision).await?
                }
            }
            self.applied = Some(entry.log_id);
            if let Some(responder) = responder {
                responder.send(());
            }
            // A voter that catches up applies thousands of entries in a row, on the thread that also answers
            // heartbeats.
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        self.committed.send_if_modified(|committed| {
            committed.unsaved = None;
            committed.forget_beyond(ENTRIES_KEPT);
            false
        });
        self.builder()
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMetaOf<Types>, file: Bytes) -> io::Result<()> {
        let snapshot = Snapshot { meta: meta.clone(), snapshot: file };
        // The snapshot is decoded first, so that an unusable one never replaces a good one.
        let committed = self.unpack(&snapshot).await?;
        self.files.save(snapshot.clone()).await.map_err(|error| self.files.fail(error))?;
        self.adopt(snapshot.meta, committed);
        Ok(())
    }

    /// Reads the snapshot file. If that fails, a running voter builds a snapshot from the image in memory.
    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let file = self.files.snapshot.clone();
        let error = match self.files.env.blocking(move || file.read()).await {
            Ok(snapshot) => return Ok(snapshot),
            Err(error) if self.applied.is_some() && (is_damage(&error) || is_shortage(&error)) => error,
            Err(error) => return Err(self.files.fail(error)),
        };
        let snapshot = self.builder().encode().await;
        if is_damage(&error) {
            tracing::warn!("{}: {error}; it is written anew from memory", self.files.folder.display());
            if let Err(error) = self.files.save(snapshot.clone()).await
                && !is_shortage(&error)
            {
                return Err(self.files.fail(error));
            }
        }
        Ok(Some(snapshot))
    }
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    type SnapshotData = Bytes;

    /// Builds and saves a snapshot, and retries while resources are short. The voter keeps working meanwhile, and only
    /// its log grows.
    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let snapshot = self.encode().await;
        let mut is_logged = false;
        while let Err(error) = self.files.save(snapshot.clone()).await {
            if !is_shortage(&error) {
                return Err(self.files.fail(error));
            }
            if !std::mem::replace(&mut is_logged, true) {
                tracing::warn!("the controller cannot save a snapshot, and keeps trying: {error}");
            }
            sleep(SHORTAGE_PAUSE).await;
        }
        Ok(snapshot)
    }
}

fn unreadable(what: &str, error: &serde_json::Error) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, format!("this release cannot read {what}: {error}"))
}
