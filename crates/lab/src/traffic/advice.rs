//! What would have prevented a finding, in the words of the client's library.

use super::observations::{Answer, Attempt};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Library {
    Librdkafka,
    KafkaPython,
    Aiokafka,
    Java,
    Sarama,
    FranzGo,
    KafkaJs,
    Highwater,
    /// It is given Kafka's names for the settings.
    Unknown,
}

/// How a library spells each remedy.
struct Settings {
    idempotence: &'static str,
    acks_all: &'static str,
    keep_retrying: &'static str,
    /// How the application learns that a record failed.
    check_result: &'static str,
    reset_to_earliest: &'static str,
}

const KAFKA: Settings = Settings {
    idempotence: "enable.idempotence=true",
    acks_all: "acks=all",
    keep_retrying: "leave retries at its default and raise delivery.timeout.ms",
    check_result: "check the result of every send",
    reset_to_earliest: "auto.offset.reset=earliest",
};

impl Library {
    /// Recognizes the software name of an ApiVersions request, or a library's default client id.
    pub fn recognize(name: &str) -> Self {
        const NAMES: [(&str, Library); 11] = [
            ("librdkafka", Library::Librdkafka),
            ("rdkafka", Library::Librdkafka),
            ("confluent-kafka", Library::Librdkafka),
            ("rust-rdkafka", Library::Librdkafka),
            ("kafka-python", Library::KafkaPython),
            ("aiokafka", Library::Aiokafka),
            ("apache-kafka-java", Library::Java),
            ("sarama", Library::Sarama),
            ("kgo", Library::FranzGo),
            ("kafkajs", Library::KafkaJs),
            ("highwater", Library::Highwater),
        ];
        NAMES.iter().find(|(start, _)| name.starts_with(start)).map_or(Self::Unknown, |&(_, library)| library)
    }

    pub fn name(self) -> Option<&'static str> {
        Some(match self {
            Self::Librdkafka => "librdkafka",
            Self::KafkaPython => "kafka-python",
            Self::Aiokafka => "aiokafka",
            Self::Java => "Java",
            Self::Sarama => "sarama",
            Self::FranzGo => "franz-go",
            Self::KafkaJs => "KafkaJS",
            Self::Highwater => "highwater-client",
            Self::Unknown => return None,
        })
    }

    fn settings(self) -> Settings {
        match self {
            Self::Java | Self::Highwater | Self::Unknown => KAFKA,
            Self::Librdkafka => Settings {
                keep_retrying: "leave retries at its default and raise message.timeout.ms",
                check_result: "check every delivery report",
                ..KAFKA
            },
            Self::KafkaPython => Settings {
                idempotence: "enable_idempotence=True",
                acks_all: "acks=\"all\"",
                keep_retrying: "raise retries and delivery_timeout_ms",
                check_result: "check the future that send() returns",
                reset_to_earliest: "auto_offset_reset=\"earliest\"",
            },
            Self::Aiokafka => Settings { keep_retrying: "set enable_idempotence=True", ..Self::KafkaPython.settings() },
            Self::Sarama => Settings {
                idempotence: "Producer.Idempotent = true and Net.MaxOpenRequests = 1",
                acks_all: "Producer.RequiredAcks = sarama.WaitForAll",
                keep_retrying: "raise Producer.Retry.Max",
                reset_to_earliest: "Consumer.Offsets.Initial = sarama.OffsetOldest",
                ..KAFKA
            },
            Self::FranzGo => Settings {
                idempotence: "no kgo.DisableIdempotentWrite()",
                acks_all: "kgo.RequiredAcks(kgo.AllISRAcks())",
                keep_retrying: "raise kgo.RecordRetries and kgo.RecordDeliveryTimeout",
                reset_to_earliest: "kgo.ConsumeResetOffset(kgo.NewOffset().AtStart())",
                ..KAFKA
            },
            Self::KafkaJs => Settings {
                idempotence: "idempotent: true",
                acks_all: "acks: -1",
                keep_retrying: "raise retry.retries",
                reset_to_earliest: "fromBeginning: true",
                ..KAFKA
            },
        }
    }
}

pub(super) fn for_lost(attempt: &Attempt) -> String {
    match attempt.acks {
        -1 => "The client asked for acks=all, so look at the topic: give it three replicas, min.insync.replicas=2 and \
               unclean.leader.election.enable=false, and flush.messages=1 if all replicas may lose power together."
            .to_owned(),
        _ => {
            format!("Use {}, so that a record is acknowledged only once it is replicated.", settings(attempt).acks_all)
        }
    }
}

/// `is_resend` says whether the application sent the record again, and not its library.
pub(super) fn for_duplicated(attempt: &Attempt, is_resend: bool) -> String {
    let Settings { idempotence, keep_retrying, .. } = settings(attempt);
    if attempt.is_transactional {
        "A commit without an answer may have succeeded. Repeat the commit and not the records, or commit the input's \
         offsets in the same transaction and go on from those."
            .to_owned()
    } else if attempt.batch.producer.is_some() {
        format!(
            "Idempotence covers only the retries of one producer, until it reports a failure. Let the library do the \
             retrying ({keep_retrying}), use transactions, or give each record an id by which consumers drop repeats."
        )
    } else if is_resend {
        format!(
            "Do not send a record again after a timeout or a lost connection. Use {idempotence}, and let the library \
             do the retrying ({keep_retrying})."
        )
    } else {
        format!("Use {idempotence}, so that the broker recognizes a retry.")
    }
}

pub(super) fn for_reordered(attempt: &Attempt, is_resend: bool) -> String {
    let Settings { idempotence, keep_retrying, .. } = settings(attempt);
    if is_resend || attempt.batch.producer.is_some() {
        format!(
            "Use {idempotence} and let the library do the retrying ({keep_retrying}), or wait for each record's result \
             before sending the next."
        )
    } else {
        format!("Use {idempotence}, which keeps the order through retries.")
    }
}

pub(super) fn for_refused(attempt: &Attempt) -> String {
    let Settings { acks_all, keep_retrying, check_result, .. } = settings(attempt);
    match attempt.answer {
        Answer::NotExpected => format!("Use {acks_all}. With acks=0 the client never learns that a write failed."),
        answer if answer.error().is_some_and(|error| !error.is_retriable()) => {
            format!("No library retries this error, so {check_result}, and handle the failure.")
        }
        _ => format!("Let the library go on retrying ({keep_retrying}), flush before exiting, and {check_result}."),
    }
}

pub(super) fn for_skipped(library: Library, is_reset: bool) -> String {
    if is_reset {
        let setting = library.settings().reset_to_earliest;
        return format!("Use {setting}, so that a consumer that has fallen behind goes on with the oldest record.");
    }
    "Commit the offset of the last processed record plus one, and never the end of the log.".to_owned()
}

fn settings(attempt: &Attempt) -> Settings {
    attempt.request.client.library.settings()
}
