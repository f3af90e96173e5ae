//! The names of Kafka's APIs and errors, in the spellings that clients and manuals use.

use highwater_wire::api::SUPPORTED;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;

const API_ALIASES: [(&str, ApiKey); 3] = [
    ("commit", ApiKey::OffsetCommit),
    ("group-coordinator", ApiKey::FindCoordinator),
    ("api-version", ApiKey::ApiVersions),
];
/// Kafka's earlier names, and those of librdkafka and of Java's exceptions.
const ERROR_ALIASES: [(&str, ResponseError); 11] = [
    ("UNKNOWN", ResponseError::UnknownServerError),
    ("INVALID_MSG", ResponseError::CorruptMessage),
    ("UNKNOWN_TOPIC_OR_PART", ResponseError::UnknownTopicOrPartition),
    ("NOT_LEADER_FOR_PARTITION", ResponseError::NotLeaderOrFollower),
    ("TIMEOUT", ResponseError::RequestTimedOut),
    ("MSG_SIZE_TOO_LARGE", ResponseError::MessageTooLarge),
    ("RECORD_TOO_LARGE", ResponseError::MessageTooLarge),
    ("GROUP_LOAD_IN_PROGRESS", ResponseError::CoordinatorLoadInProgress),
    ("GROUP_COORDINATOR_NOT_AVAILABLE", ResponseError::CoordinatorNotAvailable),
    ("NOT_COORDINATOR_FOR_GROUP", ResponseError::NotCoordinator),
    ("OUT_OF_ORDER_SEQUENCE", ResponseError::OutOfOrderSequenceNumber),
];

/// Returns a name such as `offset-commit`.
pub(crate) fn api_name(api: ApiKey) -> String {
    separate_words(&format!("{api:?}"), '-').to_lowercase()
}

/// Returns Kafka's name for an error, such as `NOT_ENOUGH_REPLICAS`.
pub(crate) fn error_name(error: ResponseError) -> String {
    match error {
        ResponseError::Unknown(code) => code.to_string(),
        _ => separate_words(&error.to_string(), '_').to_uppercase(),
    }
}

/// Reads the name or the key of an API that brokers serve.
pub(crate) fn parse_api(text: &str) -> Result<ApiKey, String> {
    let known = SUPPORTED.iter().map(|api| (api_name(api.key), api.key as i16, api.key));
    find(text, known.collect(), &API_ALIASES).map_err(|nearest| match nearest {
        Some(name) => format!("{text:?} is not an API that the brokers serve; did you mean {name}?"),
        None => format!("{text:?} is not an API that the brokers serve, such as produce, fetch or offset-commit"),
    })
}

/// Reads the name or the code of an error.
pub(crate) fn parse_error(text: &str) -> Result<ResponseError, String> {
    let errors = (-1..=255).filter_map(ResponseError::try_from_code);
    let errors = errors.filter(|error| !matches!(error, ResponseError::Unknown(_)));
    let known = errors.map(|error| (error_name(error), error.code(), error));
    find(text, known.collect(), &ERROR_ALIASES).map_err(|nearest| match nearest {
        Some(name) => format!("{text:?} is not one of Kafka's errors; did you mean {name}?"),
        None => format!("{text:?} is not one of Kafka's errors, such as NOT_ENOUGH_REPLICAS or 19"),
    })
}

/// Finds a value by its name or number. The error is the nearest name, if one is near.
fn find<T: Copy>(text: &str, known: Vec<(String, i16, T)>, aliases: &[(&str, T)]) -> Result<T, Option<String>> {
    let wanted = normalize(text);
    if let Ok(number) = text.parse::<i16>() {
        return known.iter().find(|(_, code, _)| *code == number).map(|&(_, _, value)| value).ok_or(None);
    }
    let mut names = known.iter().map(|(name, _, value)| (name.as_str(), *value)).chain(aliases.iter().copied());
    if let Some((_, value)) = names.find(|(name, _)| normalize(name) == wanted) {
        return Ok(value);
    }
    let scored = known.into_iter().map(|(name, ..)| (strsim::jaro_winkler(&normalize(&name), &wanted), name));
    Err(scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name))
}

/// Drops the case, the separators, and what libraries put around a name.
fn normalize(name: &str) -> String {
    let plain: String = name.to_lowercase().chars().filter(|letter| !"-_. ".contains(*letter)).collect();
    let plain = plain.strip_prefix("rdkafkaresperr").unwrap_or(&plain);
    let without_suffix = ["exception", "error", "request"].iter().find_map(|suffix| plain.strip_suffix(suffix));
    without_suffix.unwrap_or(plain).to_owned()
}

fn separate_words(camel_case: &str, separator: char) -> String {
    let separated = |letter: char| letter.is_uppercase().then_some(separator).into_iter().chain([letter]);
    camel_case.chars().flat_map(separated).skip(1).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_that_is_shown_is_read_back() {
        for api in SUPPORTED {
            assert_eq!(parse_api(&api_name(api.key)), Ok(api.key));
        }
        for error in (-1..=120).filter_map(ResponseError::try_from_code) {
            assert_eq!(parse_error(&error_name(error)), Ok(error));
        }
    }

    #[test]
    fn the_usual_spellings_are_read() {
        for text in ["offset-commit", "OffsetCommit", "OFFSET_COMMIT", "OffsetCommitRequest", "commit", "8"] {
            assert_eq!(parse_api(text), Ok(ApiKey::OffsetCommit), "{text}");
        }
        for text in [
            "not-leader-or-follower",
            "NotLeaderOrFollowerException",
            "NotLeaderForPartitionError",
            "RD_KAFKA_RESP_ERR_NOT_LEADER_FOR_PARTITION",
            "6",
        ] {
            assert_eq!(parse_error(text), Ok(ResponseError::NotLeaderOrFollower), "{text}");
        }
    }

    #[test]
    fn a_wrong_name_gets_the_nearest_one() {
        assert!(parse_api("prodcue").unwrap_err().ends_with("did you mean produce?"));
        assert!(parse_error("NOT_LEADER").unwrap_err().ends_with("did you mean NOT_LEADER_OR_FOLLOWER?"));
        for text in ["", "0", "NONE", "9999", "zzz"] {
            assert!(parse_error(text).unwrap_err().contains("is not one of Kafka's errors"), "{text}");
        }
    }
}
