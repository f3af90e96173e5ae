//! The reasons for changes, with their evidence. Logs, the CLI, the page and tests all render these values.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::display::{Brokers, Count, List, Seconds, Text};
use crate::{FeatureLevel, LeaderEpoch, LogEnd, MoveGoal, NodeId, Offset, Timestamp};

/// A reason, and when it took effect.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Cause {
    pub time: Timestamp,
    pub reason: Reason,
}

/// The trigger of a change. It displays as a clause that can follow "because".
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Reason {
    /// The cluster, or its controller quorum, started.
    Started,
    /// Every broker and controller supports a higher feature level.
    SupportedByAll,
    /// The active controller was not heard for this long.
    ControllerSilent { previous: NodeId, millis: u64 },
    /// The active controller's process ended.
    ControllerGone { previous: NodeId },
    /// The active controller transferred its leadership in order to stop.
    ControllerStopping { previous: NodeId },
    /// The active controller lost its majority, or restarted.
    ControllerDeposed { previous: NodeId },
    /// The active controller gave way, because these brokers had not reached it for this long and did reach another.
    ControllerUnreachable { previous: NodeId, brokers: Vec<NodeId>, millis: u64 },
    /// The active controller transferred its leadership in order to be removed from the voters.
    ControllerLeaving { previous: NodeId },
    /// An operator made one voter the only one, after the loss of a majority.
    QuorumRecovered,

    /// A broker registered for the first time.
    Joined { broker: NodeId },
    /// A broker registered again after a clean shutdown.
    RestartedCleanly { broker: NodeId },
    /// A broker registered again, and may have lost the tails of its logs.
    RestartedUncleanly { broker: NodeId },
    /// A broker registered again, with another data directory.
    NewStorage { broker: NodeId },
    /// A fenced broker sent a heartbeat, and has caught up with the metadata.
    Ready { broker: NodeId },
    /// The controller got no heartbeat for this long.
    Silent { broker: NodeId, millis: u64 },
    /// The broker's side closed its connection, and it had not come back after this long.
    Disconnected { broker: NodeId, millis: u64 },
    /// The broker's process is known to have ended.
    ProcessGone { broker: NodeId },
    /// The broker requested a controlled shutdown.
    Stopping { broker: NodeId },
    /// The broker sent heartbeats, and had heard none of the controller's answers for this long.
    Deaf { broker: NodeId, millis: u64 },
    /// The broker was behind the metadata, and had made no progress with it for this long.
    MetadataStalled { broker: NodeId, millis: u64 },
    /// The runtime that serves the broker's clients and replicas had not run for this long.
    RuntimeStalled { broker: NodeId, millis: u64 },

    /// An append has waited for the follower for too long.
    Lagging { follower: NodeId, records: i64, millis: u64 },
    /// The leader has not heard from the follower for this long.
    NotFollowing { follower: NodeId, millis: u64 },
    /// The leader could not reach its minimum, because the `silent` replicas had not answered it for this long. The
    /// first of the `connected` replicas was answered by the rest of them.
    LeaderCutOff { broker: NodeId, silent: Vec<NodeId>, connected: Vec<NodeId>, millis: u64 },
    /// The follower's log reached this offset, which is enough to join the ISR.
    CaughtUp { follower: NodeId, log_end: Offset },
    /// The leader proposed a follower that was fenced, stopping, faulty, restarted or no longer assigned.
    JoinRefused { follower: NodeId },
    /// A broker reported a problem with a replica's files.
    Faulty { broker: NodeId, fault: Fault },
    /// A broker reported that the problem is over.
    FaultCleared { broker: NodeId },
    /// The replicas of a leaderless partition said where their logs end.
    LogsCompared,
    /// The periodic check found the preferred leader in sync, but not leading.
    PreferredLeader,
    /// Every target of a reassignment is in sync.
    ReassignmentComplete,
    /// The change is a step of a drain or a rebalance.
    Moving { goal: MoveGoal },
    /// A drain or a rebalance was cancelled, and takes back a move.
    MovesCancelled { goal: MoveGoal },
    /// A drain or a rebalance takes back a move, because the broker that was to get the replica has stayed down.
    MoveTargetDown { goal: MoveGoal, broker: NodeId },
    /// A drain or a rebalance has reached its goal.
    MovesComplete,
    /// An internal topic has fewer replicas than it should, and there is now a broker for another.
    ReplicationFactorShort { wanted: i16 },
    /// A setting that the controller acts on got this effective value.
    Setting { name: String, value: String },
    /// Somebody asked for it through the admin API.
    Operator,
    /// This client asked for it through the admin API.
    Requested { principal: Arc<str>, host: IpAddr },
    /// A client used a topic that did not exist.
    FirstUse,

    /// A replica truncated records in this leader epoch.
    Diverged {
        leader_epoch: LeaderEpoch,
        #[serde(default)]
        cause: TruncationCause,
    },
    /// Records did not match their checksums.
    ChecksumMismatch,

    /// A consumer joined its group, or joined again with other subscriptions.
    MemberJoined { member: String },
    /// A consumer left its group, or was removed from it.
    MemberLeft { member: String },
    /// A group's coordinator got no heartbeat from a consumer for this long.
    MemberSilent { member: String, millis: u64 },
    /// A consumer asked for a rebalance, perhaps saying why.
    MemberRejoined { member: String, detail: Option<String> },
    /// A consumer joined a generation, and did not ask for its assignment for this long.
    MemberDidNotSync { member: String, millis: u64 },
    /// A group's coordinator could not store a generation's assignments on enough replicas.
    AssignmentsNotStored,
    /// A consumer was told to give up partitions, and had not done so after this long.
    MemberDidNotRevoke { member: String, millis: u64 },
    /// A consumer had not joined a rebalance after this long.
    MemberDidNotRejoin { member: String, millis: u64 },
    /// A consumer left, saying that its application had not polled for this long.
    MemberDidNotPoll { member: String, millis: u64 },
    /// A static member left, and no successor had come after this long.
    MemberDidNotReturn { member: String, millis: u64 },
    /// A consumer asked for other topics or another assignor.
    SubscriptionChanged { member: String },
    /// A topic that a group subscribes to was created, deleted or given more partitions.
    SubscribedTopicsChanged,
    /// A group went back to the classic protocol.
    ProtocolChanged,

    /// A transaction was still open when its timeout, of this length, had passed.
    TransactionTimedOut { millis: u64 },
    /// Another producer started with the same transactional id.
    ProducerReplaced,
    /// An unclean election began this leader epoch, and may have lost part of a transaction.
    UncleanElection { leader_epoch: LeaderEpoch },
    /// A transaction was open in a partition, and no coordinator was going to end it.
    TransactionDisowned,
}

/// A problem with a replica's files.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Fault {
    /// The replica cannot append. Its existing records are intact.
    DiskFull,
    /// A write or an fsync failed, so acknowledged records may not be on the disk.
    DiskFailed { error: String },
    /// The records from `from` up to `to` do not match their checksums.
    Damaged { from: Offset, to: Offset },
    /// A call to the disk had waited for this long. The replica's records are intact. The controller sets and clears
    /// this fault by itself, because the replica may be unable to act.
    DiskStalled { operation: DiskOperation, millis: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DiskOperation {
    Write,
    Fsync,
    Read,
}

/// The reason why a replica truncated its log.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TruncationCause {
    /// The leader does not have the records.
    #[default]
    NotInLeader,
    /// The leader cannot continue the replica's log, so the replica copies the leader's log from the start.
    FullCopy,
    /// Recovery found the first of the records damaged or missing.
    Damaged,
    /// The metadata does not assign this log to the broker. `topic` is the name in the log's directory.
    NotInMetadata { topic: Arc<str> },
}

impl Reason {
    /// Returns the level that added it, if that is later than the level of the records that can hold it.
    pub fn required_level(&self) -> FeatureLevel {
        match self {
            Self::ControllerLeaving { .. } | Self::QuorumRecovered => FeatureLevel::OPERATIONS,
            Self::ControllerUnreachable { .. }
            | Self::Deaf { .. }
            | Self::MetadataStalled { .. }
            | Self::RuntimeStalled { .. }
            | Self::LeaderCutOff { .. }
            | Self::Faulty { fault: Fault::DiskStalled { .. }, .. } => FeatureLevel::GREY_FAILURES,
            Self::Moving { .. } | Self::MovesCancelled { .. } | Self::MoveTargetDown { .. } | Self::MovesComplete => {
                FeatureLevel::OPERATIONS
            }
            Self::MemberDidNotRevoke { .. }
            | Self::MemberDidNotRejoin { .. }
            | Self::MemberDidNotPoll { .. }
            | Self::MemberDidNotReturn { .. }
            | Self::SubscriptionChanged { .. }
            | Self::SubscribedTopicsChanged
            | Self::ProtocolChanged => FeatureLevel::CONSUMER_GROUPS,
            _ => FeatureLevel::INITIAL,
        }
    }

    /// Returns the broker that the reason is about.
    pub fn broker(&self) -> Option<NodeId> {
        match self {
            Self::Joined { broker }
            | Self::RestartedCleanly { broker }
            | Self::RestartedUncleanly { broker }
            | Self::NewStorage { broker }
            | Self::Ready { broker }
            | Self::Silent { broker, .. }
            | Self::Disconnected { broker, .. }
            | Self::ProcessGone { broker }
            | Self::Stopping { broker }
            | Self::Deaf { broker, .. }
            | Self::MetadataStalled { broker, .. }
            | Self::RuntimeStalled { broker, .. }
            | Self::LeaderCutOff { broker, .. }
            | Self::Faulty { broker, .. }
            | Self::FaultCleared { broker } => Some(*broker),
            Self::Lagging { follower, .. }
            | Self::NotFollowing { follower, .. }
            | Self::CaughtUp { follower, .. }
            | Self::JoinRefused { follower } => Some(*follower),
            _ => None,
        }
    }
}

/// The way in which a partition's leader was chosen.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Election {
    /// The new leader was in the ISR.
    InSync,
    /// The new leader was outside the ISR, but known to hold every committed record.
    Eligible,
    /// Every live candidate might have lost its tail, and the new leader had the most complete of their logs. No
    /// committed record is lost, unless at least `min.insync.replicas` replicas lost data.
    MostComplete { logs: Vec<(NodeId, LogEnd)> },
    /// No complete replica was alive, and the new leader had the most complete of the live logs.
    Unclean { logs: Vec<(NodeId, LogEnd)>, forced: bool },
    /// Every replica had lost its storage.
    AllStorageNew { logs: Vec<(NodeId, LogEnd)> },
}

impl Election {
    /// Returns the logs that were compared.
    pub fn logs(&self) -> &[(NodeId, LogEnd)] {
        match self {
            Self::InSync | Self::Eligible => &[],
            Self::MostComplete { logs } | Self::Unclean { logs, .. } | Self::AllStorageNew { logs } => logs,
        }
    }

    /// Returns whether the leader was chosen without a guarantee that it holds every committed record.
    pub fn is_unclean(&self) -> bool {
        matches!(self, Self::Unclean { .. } | Self::AllStorageNew { .. })
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Started => write!(f, "the controllers started"),
            Self::SupportedByAll => write!(f, "every node supports it"),
            Self::ControllerSilent { previous, millis } => {
                write!(f, "controller {previous} was silent for {}", Seconds(*millis))
            }
            Self::ControllerGone { previous } => write!(f, "the process of controller {previous} is gone"),
            Self::ControllerStopping { previous } => write!(f, "controller {previous} is stopping"),
            Self::ControllerLeaving { previous } => write!(f, "controller {previous} is being removed from the voters"),
            Self::QuorumRecovered => write!(f, "an operator recovered the lost quorum from this voter's log"),
            Self::ControllerDeposed { previous } => write!(f, "controller {previous} restarted or lost its majority"),
            Self::ControllerUnreachable { previous, brokers, millis } => write!(
                f,
                "{} reached other controllers, but not controller {previous} for {}",
                Brokers(brokers, "and"),
                Seconds(*millis)
            ),
            Self::Joined { broker } => write!(f, "broker {broker} joined the cluster"),
            Self::RestartedCleanly { broker } => write!(f, "broker {broker} restarted after a clean stop"),
            Self::RestartedUncleanly { broker } => {
                write!(f, "broker {broker} restarted after a crash and may have lost its latest writes")
            }
            Self::NewStorage { broker } => write!(f, "broker {broker} came back with new storage"),
            Self::Ready { broker } => write!(f, "broker {broker} is alive and has the current metadata"),
            Self::Silent { broker, millis } => write!(f, "broker {broker} was silent for {}", Seconds(*millis)),
            Self::Disconnected { broker, millis } => {
                write!(f, "broker {broker} closed its connection and was not back after {}", Seconds(*millis))
            }
            Self::ProcessGone { broker } => write!(f, "the process of broker {broker} is gone"),
            Self::Stopping { broker } => write!(f, "broker {broker} is stopping"),
            Self::Deaf { broker, millis } => {
                write!(f, "broker {broker} sends heartbeats, but has not heard the controller for {}", Seconds(*millis))
            }
            Self::MetadataStalled { broker, millis } => {
                write!(f, "broker {broker} is behind the metadata, and has applied none for {}", Seconds(*millis))
            }
            Self::RuntimeStalled { broker, millis } => {
                write!(f, "broker {broker} sends heartbeats, but has served nothing for {}", Seconds(*millis))
            }
            Self::LeaderCutOff { broker, silent, connected, millis } => {
                let waited = Seconds(*millis);
                match connected.split_first() {
                    Some((successor, others)) if connected.iter().any(|id| !silent.contains(id)) => write!(
                        f,
                        "broker {successor} reaches {}, while broker {broker} has not reached {} for {waited}",
                        Brokers(others, "and"),
                        Brokers(silent, "and"),
                    ),
                    _ => write!(
                        f,
                        "{} reach each other but not broker {broker}, which has not heard them for {waited}",
                        Brokers(connected, "and")
                    ),
                }
            }
            Self::Lagging { follower, records, millis } => {
                write!(f, "broker {follower} was {} behind for {}", Count(*records, "record"), Seconds(*millis))
            }
            Self::NotFollowing { follower, millis } => {
                write!(f, "broker {follower} did not follow the leader for {}", Seconds(*millis))
            }
            Self::CaughtUp { follower, log_end } => write!(f, "broker {follower} caught up at offset {log_end}"),
            Self::JoinRefused { follower } => write!(f, "broker {follower} was in no state to join the ISR"),
            Self::Faulty { broker, fault } => write!(f, "on broker {broker}, {fault}"),
            Self::FaultCleared { broker } => write!(f, "the files on broker {broker} are in order again"),
            Self::LogsCompared => write!(f, "the live replicas said where their logs end"),
            Self::PreferredLeader => write!(f, "the preferred leader is in sync again"),
            Self::ReassignmentComplete => write!(f, "every target of the reassignment is in sync"),
            Self::Moving { goal } => write!(f, "{goal} is under way"),
            Self::MovesCancelled { goal } => write!(f, "{goal} was cancelled"),
            Self::MoveTargetDown { goal, broker } => {
                write!(f, "{goal} gave up on broker {broker}, which could not take its copy")
            }
            Self::MovesComplete => write!(f, "nothing is left to move"),
            Self::ReplicationFactorShort { wanted } => {
                write!(f, "the topic should have {}", Count(i64::from(*wanted), "replica"))
            }
            Self::Setting { name, value } => write!(f, "{} is now {}", Text(name), Text(value)),
            Self::Operator => write!(f, "an operator asked for it"),
            Self::Requested { principal, host } => write!(f, "{} asked for it from {host}", Text(principal)),
            Self::FirstUse => write!(f, "a client used it for the first time"),
            Self::Diverged { leader_epoch, cause } => match cause {
                TruncationCause::NotInLeader => write!(f, "the leader of epoch {leader_epoch} does not have them"),
                TruncationCause::FullCopy => {
                    write!(f, "it has to copy the whole log from the leader of epoch {leader_epoch}")
                }
                TruncationCause::Damaged => write!(f, "the first of them was damaged or missing when it started"),
                TruncationCause::NotInMetadata { .. } => {
                    write!(f, "the metadata neither gives it that log nor shows that the log was deleted")
                }
            },
            Self::ChecksumMismatch => write!(f, "they did not match their checksums"),
            Self::MemberJoined { member } => write!(f, "member {} joined", Text(member)),
            Self::MemberLeft { member } => write!(f, "member {} left", Text(member)),
            Self::MemberSilent { member, millis } => {
                write!(f, "member {} was silent for {}", Text(member), Seconds(*millis))
            }
            Self::MemberDidNotSync { member, millis } => {
                write!(f, "member {} did not ask for its assignment for {}", Text(member), Seconds(*millis))
            }
            Self::AssignmentsNotStored => write!(f, "the coordinator could not store the last assignments"),
            Self::MemberDidNotRevoke { member, millis } => {
                write!(
                    f,
                    "member {} took longer than {} to poll and give up partitions",
                    Text(member),
                    Seconds(*millis)
                )
            }
            Self::MemberDidNotRejoin { member, millis } => {
                write!(f, "member {} took longer than {} to poll and join again", Text(member), Seconds(*millis))
            }
            Self::MemberDidNotPoll { member, millis } => {
                write!(f, "member {} took longer than {} to poll, and left", Text(member), Seconds(*millis))
            }
            Self::MemberDidNotReturn { member, millis } => {
                write!(f, "static member {} left and was not back after {}", Text(member), Seconds(*millis))
            }
            Self::SubscriptionChanged { member } => write!(f, "member {} changed its subscription", Text(member)),
            Self::SubscribedTopicsChanged => write!(f, "its topics or their partitions changed"),
            Self::ProtocolChanged => write!(f, "it went back to the classic protocol"),
            Self::TransactionTimedOut { millis } => write!(f, "it ran past its timeout of {}", Seconds(*millis)),
            Self::ProducerReplaced => write!(f, "another producer started with the same transactional id"),
            Self::UncleanElection { leader_epoch } => {
                write!(f, "the unclean election for leader epoch {leader_epoch} may have lost part of it")
            }
            Self::TransactionDisowned => write!(f, "no coordinator knew of it, so nothing else would have ended it"),
            Self::MemberRejoined { member, detail } => {
                write!(f, "member {} joined again", Text(member))?;
                detail.iter().try_for_each(|detail| write!(f, " ({})", Text(detail)))
            }
        }
    }
}

/// A clause about the leader, such as "it was in sync".
impl fmt::Display for Election {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let logs = List(self.logs().iter().map(|(id, end)| format!("broker {id} {end}")));
        match self {
            Self::InSync => write!(f, "it was in sync"),
            Self::Eligible => write!(f, "it was eligible, holding every committed record"),
            Self::MostComplete { .. } => {
                write!(f, "it had the most complete of the logs that may have lost their tail: {logs}")
            }
            Self::Unclean { forced, .. } => {
                let leave = if *forced { "forced by an operator" } else { "unclean.leader.election.enable is set" };
                write!(f, "it had the most complete live log in an unclean election ({leave}): {logs}")
            }
            Self::AllStorageNew { .. } => write!(f, "every replica has new storage, so the records are lost: {logs}"),
        }
    }
}

impl fmt::Display for LogEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "at offset {}", self.offset)?;
        self.epoch.iter().try_for_each(|epoch| write!(f, " in epoch {epoch}"))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DiskFull => write!(f, "the disk is full"),
            Self::DiskFailed { error } => write!(f, "the disk failed: {}", Text(error)),
            Self::Damaged { from, to } => write!(f, "offsets {from} to {} are damaged", *to + -1),
            Self::DiskStalled { operation, millis } => {
                let call = match operation {
                    DiskOperation::Write => "a write to",
                    DiskOperation::Fsync => "an fsync on",
                    DiskOperation::Read => "a read from",
                };
                write!(f, "{call} its disk has waited for {}", Seconds(*millis))
            }
        }
    }
}
