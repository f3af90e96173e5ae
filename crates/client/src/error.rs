//! The errors of requests to a cluster.

use std::time::Duration;
use std::{fmt, io};

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

/// A request that failed, after whatever retries were possible.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No connection could be made, so nothing was sent.
    #[error("cannot connect to {}: {cause}. {}", describe(address, *broker), likely_cause(*kind, *broker))]
    #[non_exhaustive]
    Unreachable {
        /// The host and port that were tried.
        address: String,
        /// The broker that advertises the address, or `None` for a bootstrap server.
        broker: Option<i32>,
        /// The class of failure. A name that does not resolve is [`io::ErrorKind::NotFound`].
        kind: io::ErrorKind,
        /// The failure in words.
        cause: String,
    },
    /// One side did not accept the other's certificate, or the two have no TLS in common. Nothing was sent.
    #[error("TLS with {address} failed: {cause}")]
    #[non_exhaustive]
    Tls {
        /// The broker's host and port.
        address: String,
        /// The failure in words.
        cause: String,
    },
    /// The broker refused the user name and password, or did not prove that it knows them. Nothing was sent.
    #[error("cannot log in at {address} as {user:?}: {cause}")]
    #[non_exhaustive]
    Login {
        /// The broker's host and port.
        address: String,
        /// The user name that was tried.
        user: String,
        /// The failure in words.
        cause: String,
    },
    /// The listener has another security protocol or SASL mechanism than this client.
    #[error("cannot use {address}: {cause}")]
    #[non_exhaustive]
    SecurityMismatch {
        /// The broker's host and port.
        address: String,
        /// What the listener expects.
        cause: String,
    },
    /// The connection ended, or was given up, before the response came. The broker may have acted on the request.
    #[error("no response from {address}: {cause}")]
    #[non_exhaustive]
    Disconnected {
        /// The broker's host and port.
        address: String,
        /// Why the connection ended.
        cause: String,
    },
    /// The cluster answered with an error.
    #[error("{subject}: {} ({code})", message.as_deref().unwrap_or(code.meaning()))]
    #[non_exhaustive]
    Refused {
        /// The protocol's error code.
        code: ErrorCode,
        /// What the error is about, such as `topic orders`.
        subject: String,
        /// The broker's own explanation, if it gave one.
        message: Option<String>,
    },
    /// The time allowed for an operation and its retries ran out.
    #[error("timed out after {after:?} {doing}{}", last.as_ref().map(|last| format!(": {last}")).unwrap_or_default())]
    #[non_exhaustive]
    TimedOut {
        /// The operation, such as `creating a topic`.
        doing: &'static str,
        /// The time that was allowed.
        after: Duration,
        /// Why the last attempt failed, if one did.
        last: Option<Box<Error>>,
    },
    /// The broker and this client have no version of an API in common.
    #[error("{address} does not support a version of {api} that this client speaks")]
    #[non_exhaustive]
    Unsupported {
        /// The broker's host and port.
        address: String,
        /// The API's name.
        api: String,
    },
    /// A request could not be encoded, or a response made no sense.
    #[error("protocol error: {problem}")]
    #[non_exhaustive]
    Protocol {
        /// What was wrong.
        problem: String,
    },
}

/// An error code of the Kafka protocol. It displays as Kafka's name for it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ErrorCode(i16);

macro_rules! error_codes {
    ($($name:ident = $code:literal, $meaning:literal;)*) => {
        impl ErrorCode {
            $(
                #[doc = concat!("Code ", $code, ": ", $meaning, ".")]
                pub const $name: Self = Self($code);
            )*

            pub(crate) fn meaning(self) -> &'static str {
                match self.0 {
                    $($code => $meaning,)*
                    _ => "the broker refused",
                }
            }
        }
    };
}

error_codes! {
    OFFSET_OUT_OF_RANGE = 1, "the offset is outside the log";
    CORRUPT_MESSAGE = 2, "a record batch is damaged";
    UNKNOWN_TOPIC_OR_PARTITION = 3, "no such topic or partition";
    LEADER_NOT_AVAILABLE = 5, "the partition has no leader";
    NOT_LEADER_OR_FOLLOWER = 6, "the broker does not lead the partition";
    REQUEST_TIMED_OUT = 7, "the broker ran out of time";
    BROKER_NOT_AVAILABLE = 8, "the broker is not in the cluster now";
    MESSAGE_TOO_LARGE = 10, "the batch is larger than the topic's max.message.bytes";
    COORDINATOR_LOAD_IN_PROGRESS = 14, "the coordinator is still loading";
    COORDINATOR_NOT_AVAILABLE = 15, "no coordinator is available";
    NOT_COORDINATOR = 16, "the broker is not the coordinator";
    INVALID_TOPIC_EXCEPTION = 17, "the topic's name is not allowed";
    RECORD_LIST_TOO_LARGE = 18, "the batch is larger than a segment";
    NOT_ENOUGH_REPLICAS = 19, "fewer replicas are in sync than min.insync.replicas";
    NOT_ENOUGH_REPLICAS_AFTER_APPEND = 20, "the in-sync replicas fell below min.insync.replicas during the write";
    INVALID_REQUIRED_ACKS = 21, "acks is not valid";
    ILLEGAL_GENERATION = 22, "the group has rebalanced without this member";
    INCONSISTENT_GROUP_PROTOCOL = 23, "the group's members have no assignor in common";
    UNKNOWN_MEMBER_ID = 25, "the group does not know this member";
    INVALID_SESSION_TIMEOUT = 26, "session.timeout.ms is outside the range that the broker allows";
    REBALANCE_IN_PROGRESS = 27, "the group is rebalancing";
    TOPIC_AUTHORIZATION_FAILED = 29, "access to the topic is denied";
    GROUP_AUTHORIZATION_FAILED = 30, "access to the group is denied";
    CLUSTER_AUTHORIZATION_FAILED = 31, "access to the cluster is denied";
    INVALID_TIMESTAMP = 32, "a timestamp is outside the range that the topic allows";
    UNSUPPORTED_SASL_MECHANISM = 33, "the listener does not take the SASL mechanism";
    ILLEGAL_SASL_STATE = 34, "the listener expects no login now";
    UNSUPPORTED_VERSION = 35, "the broker does not offer this, or has it turned off";
    TOPIC_ALREADY_EXISTS = 36, "the topic already exists";
    INVALID_PARTITIONS = 37, "the number of partitions is not valid";
    INVALID_REPLICATION_FACTOR = 38, "the replication factor is not valid";
    INVALID_REPLICA_ASSIGNMENT = 39, "the replica assignment is not valid";
    INVALID_CONFIG = 40, "a setting is not valid";
    NOT_CONTROLLER = 41, "the broker is not the controller";
    INVALID_REQUEST = 42, "the request is not valid";
    OUT_OF_ORDER_SEQUENCE_NUMBER = 45, "an earlier batch of this producer is missing";
    DUPLICATE_SEQUENCE_NUMBER = 46, "the batch is already stored";
    INVALID_PRODUCER_EPOCH = 47, "the producer's epoch is out of date";
    INVALID_TXN_STATE = 48, "the state of the transaction does not allow this";
    INVALID_PRODUCER_ID_MAPPING = 49, "the transactional id has expired, or has another producer id";
    INVALID_TRANSACTION_TIMEOUT = 50, "transaction.timeout.ms is above the broker's transaction.max.timeout.ms";
    CONCURRENT_TRANSACTIONS = 51, "the previous transaction is still ending";
    TRANSACTION_COORDINATOR_FENCED = 52, "a later coordinator has written a marker for this producer";
    TRANSACTIONAL_ID_AUTHORIZATION_FAILED = 53, "access to the transactional id is denied";
    SECURITY_DISABLED = 54, "the cluster has no authorizer";
    OPERATION_NOT_ATTEMPTED = 55, "another part of the request failed";
    KAFKA_STORAGE_ERROR = 56, "the broker's disk failed";
    SASL_AUTHENTICATION_FAILED = 58, "the user name or the password is wrong";
    UNKNOWN_PRODUCER_ID = 59, "the broker does not know this producer";
    NON_EMPTY_GROUP = 68, "the group still has members";
    GROUP_ID_NOT_FOUND = 69, "no such group";
    FETCH_SESSION_ID_NOT_FOUND = 70, "the broker has no such fetch session";
    INVALID_FETCH_SESSION_EPOCH = 71, "the fetch is out of step with its session";
    UNSUPPORTED_COMPRESSION_TYPE = 76, "the compression type is not supported";
    MEMBER_ID_REQUIRED = 79, "the member must join again with its id";
    PREFERRED_LEADER_NOT_AVAILABLE = 80, "the preferred leader is not in sync";
    GROUP_MAX_SIZE_REACHED = 81, "the group has as many members as the broker allows";
    FENCED_INSTANCE_ID = 82, "another consumer has taken this group.instance.id";
    ELIGIBLE_LEADERS_NOT_AVAILABLE = 83, "no replica can be elected";
    ELECTION_NOT_NEEDED = 84, "no election is needed";
    NO_REASSIGNMENT_IN_PROGRESS = 85, "no reassignment is in progress";
    INVALID_RECORD = 87, "a record is not valid for this topic";
    UNSTABLE_OFFSET_COMMIT = 88, "an open transaction has an offset for the partition";
    PRODUCER_FENCED = 90, "another producer has taken the transactional id, or the transaction timed out or was aborted";
    RESOURCE_NOT_FOUND = 91, "no such user or credential";
    UNACCEPTABLE_CREDENTIAL = 93, "the user name or the credential is not allowed";
    INVALID_UPDATE_VERSION = 95, "the feature cannot have that level";
    UNKNOWN_TOPIC_ID = 100, "the topic was deleted, or the broker has not heard of it yet";
    BROKER_ID_NOT_REGISTERED = 102, "no such broker is registered";
    TRANSACTIONAL_ID_NOT_FOUND = 105, "no such transactional id";
    FETCH_SESSION_TOPIC_ID_ERROR = 106, "the fetch session mixes the names and the ids of topics";
    FENCED_MEMBER_EPOCH = 110, "the group has gone on without this member";
    UNRELEASED_INSTANCE_ID = 111, "another member still has this group.instance.id";
    UNSUPPORTED_ASSIGNOR = 112, "the broker has no such group.remote.assignor";
    STALE_MEMBER_EPOCH = 113, "the member's epoch is out of date";
    TRANSACTION_ABORTABLE = 120, "the transaction cannot go on";
    DUPLICATE_VOTER = 126, "the controller is already a voter";
    VOTER_NOT_FOUND = 127, "the controller is not a voter";
    INVALID_REGULAR_EXPRESSION = 128, "the pattern is not a valid regular expression";
}

impl Error {
    /// Returns the broker's error code: this error's own, or that of the last attempt before a timeout.
    pub fn code(&self) -> Option<ErrorCode> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            Self::TimedOut { last, .. } => last.as_ref()?.code(),
            _ => None,
        }
    }

    /// Returns whether the same request may succeed later.
    pub fn is_retriable(&self) -> bool {
        match self {
            Self::Unreachable { .. } | Self::Disconnected { .. } | Self::TimedOut { .. } => true,
            Self::Refused { code, .. } => code.is_retriable(),
            Self::Tls { .. } | Self::Login { .. } | Self::SecurityMismatch { .. } => false,
            Self::Unsupported { .. } | Self::Protocol { .. } => false,
        }
    }

    pub(crate) fn refused(code: ErrorCode, subject: impl fmt::Display) -> Self {
        Self::Refused { code, subject: subject.to_string(), message: None }
    }

    pub(crate) fn protocol(problem: impl fmt::Display) -> Self {
        Self::Protocol { problem: problem.to_string() }
    }

    pub(crate) fn left_out(subject: impl fmt::Display) -> Self {
        Self::protocol(format_args!("the response leaves out {subject}"))
    }

    pub(crate) fn timed_out(doing: &'static str, after: Duration, last: Option<Self>) -> Self {
        Self::TimedOut { doing, after, last: last.map(Box::new) }
    }
}

impl ErrorCode {
    /// Returns the number on the wire.
    pub fn number(self) -> i16 {
        self.0
    }

    /// Returns `None` for 0, which means success.
    pub(crate) fn from_wire(code: i16) -> Option<Self> {
        (code != 0).then_some(Self(code))
    }

    pub(crate) fn is_retriable(self) -> bool {
        matches!(self, Self::BROKER_NOT_AVAILABLE | Self::CONCURRENT_TRANSACTIONS)
            || ResponseError::try_from_code(self.0).is_some_and(|error| error.is_retriable())
    }
}

impl fmt::Display for ErrorCode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let known = ResponseError::try_from_code(self.0).filter(|error| !matches!(error, ResponseError::Unknown(_)));
        let Some(error) = known else { return write!(formatter, "error code {}", self.0) };
        for (index, letter) in error.to_string().char_indices() {
            let gap = if index > 0 && letter.is_ascii_uppercase() { "_" } else { "" };
            write!(formatter, "{gap}{}", letter.to_ascii_uppercase())?;
        }
        Ok(())
    }
}

impl fmt::Debug for ErrorCode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// Turns a response's error code into a result.
pub(crate) fn check(code: i16, subject: impl fmt::Display) -> Result<(), Error> {
    check_explained(code, &None, subject)
}

/// Turns a response's error code and message into a result.
pub(crate) fn check_explained(code: i16, message: &Option<StrBytes>, subject: impl fmt::Display) -> Result<(), Error> {
    let Some(code) = ErrorCode::from_wire(code) else { return Ok(()) };
    let message = message.as_deref().filter(|message| !message.is_empty()).map(str::to_owned);
    Err(Error::Refused { code, subject: subject.to_string(), message })
}

fn describe(address: &str, broker: Option<i32>) -> String {
    broker.map_or_else(|| address.to_owned(), |id| format!("broker {id} at {address}"))
}

fn likely_cause(kind: io::ErrorKind, broker: Option<i32>) -> &'static str {
    use io::ErrorKind::{ConnectionRefused, ConnectionReset, InvalidData, NotFound, UnexpectedEof};
    match (kind, broker) {
        (InvalidData | UnexpectedEof | ConnectionReset, _) => {
            "Something listens there, but it is not a running broker's listener with this client's security.protocol"
        }
        (_, Some(_)) => "Either the broker is down, or its advertised.listeners cannot be reached from here",
        (ConnectionRefused, None) => "Nothing listens there: start the cluster, or check the bootstrap server's port",
        (NotFound, None) => "Check the bootstrap server's host name",
        (_, None) => "The host may be down, frozen or behind a firewall",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_its_subject_meaning_and_code() {
        let error = check(3, "topic orders").unwrap_err();
        assert_eq!(error.to_string(), "topic orders: no such topic or partition (UNKNOWN_TOPIC_OR_PARTITION)");
        assert_eq!(check(9999, "x").unwrap_err().to_string(), "x: the broker refused (error code 9999)");
    }

    #[test]
    fn a_timeout_keeps_the_last_failure() {
        let error = Error::timed_out("sending", Duration::from_secs(1), check(19, "orders/0").err());
        assert_eq!(error.code(), Some(ErrorCode::NOT_ENOUGH_REPLICAS));
        assert!(error.to_string().starts_with("timed out after 1s sending: orders/0: fewer replicas"), "{error}");
    }
}
