//! Parses the values that faults and scenarios share: durations, and the names of topics and partitions.

use std::time::Duration;

use highwater_client::TopicPartition;
use highwater_metadata::Topic;

/// This limit keeps sums of durations and times far from overflow.
const LONGEST: Duration = Duration::from_secs(1000 * 3600);

/// Parses a whole number and its unit, such as `500ms`, `60s`, `10m` or `2h`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let units = [("ms", 1), ("s", 1000), ("m", 60_000), ("h", 3_600_000)];
    let read = |&(unit, millis): &(&str, u64)| text.strip_suffix(unit)?.parse::<u64>().ok()?.checked_mul(millis);
    let duration = units.iter().find_map(read).map(Duration::from_millis).filter(|&duration| duration <= LONGEST);
    duration.ok_or_else(|| format!("{text:?} is not a duration such as 500ms, 60s or 10m, of at most 1000h"))
}

/// Returns a duration as [`parse_duration`] reads it.
pub(crate) fn duration_text(duration: Duration) -> String {
    match millis(duration) {
        whole if whole % 1000 == 0 => format!("{}s", whole / 1000),
        other => format!("{other}ms"),
    }
}

pub(crate) fn parse_partition(text: &str) -> Result<TopicPartition, String> {
    let parts =
        text.split_once('/').and_then(|(topic, index)| Some((topic, index.parse().ok().filter(|&it| it >= 0)?)));
    let (topic, index) = parts.ok_or_else(|| format!("{text:?} is not a partition such as orders/0"))?;
    Ok(TopicPartition::new(parse_topic(topic)?, index))
}

/// Validates a topic name as a broker does, because the name goes into paths.
pub(crate) fn parse_topic(text: &str) -> Result<&str, String> {
    if Topic::check_name(text).is_ok() {
        return Ok(text);
    }
    Err(format!("{text:?} is not a topic's name, which has letters, digits, '.', '_' and '-'"))
}

pub(crate) fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
