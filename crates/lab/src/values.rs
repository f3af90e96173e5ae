//! Parses the values that faults and scenarios share: durations, rates, and the names of topics and partitions.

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

/// Parses a number of bytes per second above zero, such as `1000`, `10KB`, `1.5MB` or `512KiB/s`.
pub fn parse_byte_rate(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_ascii_lowercase();
    let rate = lower.trim_end_matches("/s");
    let (number, unit) = rate.split_at(rate.trim_end_matches(char::is_alphabetic).len());
    let units =
        [("", 1.0), ("k", 1e3), ("m", 1e6), ("g", 1e9), ("ki", 1024.0), ("mi", 1_048_576.0), ("gi", 1_073_741_824.0)];
    let factor = units.iter().find(|(name, _)| *name == unit.strip_suffix('b').unwrap_or(unit));
    let bytes = factor.zip(number.trim().parse::<f64>().ok()).map(|((_, factor), number)| (number * factor).round());
    let bytes = bytes.filter(|bytes| (1.0..1e18).contains(bytes));
    bytes
        .map(|bytes| bytes as u64)
        .ok_or_else(|| format!("{text:?} is not a rate in bytes per second above 0, such as 10MB"))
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
