//! The loggers of a broker, which the config APIs show as settings. As in Kafka, a level lasts until the node stops.

use highwater_env::LogLevels;
use highwater_metadata::display::{Excerpt, List};
use highwater_metadata::protocol::Edit;
use highwater_metadata::settings::{Description, Kind, Source};
use kafka_protocol::ResponseError;
use tracing::level_filters::LevelFilter;
use tracing::warn;

use super::admin::{AdminResult, invalid_request};
use crate::error::AdminError;

const ROOT: &str = "root";

/// Every logger but the root is named after the target of its messages, as in `RUST_LOG`. The libraries have none,
/// because their messages could hold what clients send.
const LOGGERS: &[&str] = &[
    "highwater_broker",
    "highwater_broker::api",
    "highwater_broker::coordinator",
    "highwater_broker::group",
    "highwater_broker::network",
    "highwater_broker::replication",
    "highwater_broker::transaction",
    "highwater_controller",
    "highwater_log",
    "highwater_node",
    "highwater_rpc",
    ROOT,
];

/// Kafka's names for the levels. A node that has to stop says why as an error, so `FATAL` means `ERROR`.
const LEVELS: &[(&str, LevelFilter)] = &[
    ("TRACE", LevelFilter::TRACE),
    ("DEBUG", LevelFilter::DEBUG),
    ("INFO", LevelFilter::INFO),
    ("WARN", LevelFilter::WARN),
    ("ERROR", LevelFilter::ERROR),
    ("FATAL", LevelFilter::ERROR),
    ("OFF", LevelFilter::OFF),
];

pub fn describe(levels: &LogLevels) -> Vec<Description> {
    let described = LOGGERS.iter().map(|&name| {
        let level = levels.level(target(name));
        Description {
            name,
            value: LEVELS.iter().find(|(_, known)| *known == level).map(|(word, _)| (*word).to_owned()),
            source: Source::Logger,
            synonyms: Vec::new(),
            kind: Kind::Text,
            read_only: false,
            secret: false,
            documentation: "The least severe messages of this logger that the node prints.",
        }
    });
    described.collect()
}

/// Makes all of the changes or none.
pub fn alter(levels: &LogLevels, edits: &[(String, Edit)], validate_only: bool) -> AdminResult {
    let changes = edits.iter().map(|(name, edit)| Ok((name, parse(name, edit)?)));
    let changes = changes.collect::<Result<Vec<_>, AdminError>>()?;
    if !validate_only {
        for (name, level) in changes {
            // This comes first, so that a change which silences the log still shows in it.
            match level {
                Some(level) => warn!("a client sets the logger {name} to {level}"),
                None => warn!("a client unsets the level of the logger {name}"),
            }
            levels.set(target(name), level);
        }
    }
    Ok(())
}

fn parse(name: &str, edit: &Edit) -> Result<Option<LevelFilter>, AdminError> {
    let invalid = |message| AdminError::new(ResponseError::InvalidConfig, message);
    if !LOGGERS.contains(&name) {
        return Err(invalid(format!("there is no logger \"{}\"; the broker has {}", Excerpt(name), List(LOGGERS))));
    }
    match edit {
        Edit::Set(word) => match LEVELS.iter().find(|(known, _)| known.eq_ignore_ascii_case(word.trim())) {
            Some(&(_, level)) => Ok(Some(level)),
            None => {
                let words = List(LEVELS.iter().map(|(word, _)| word));
                Err(invalid(format!("{name} cannot be \"{}\"; use one of {words}", Excerpt(word))))
            }
        },
        Edit::Delete if name == ROOT => Err(invalid_request("the root logger must have a level; set another instead")),
        Edit::Delete => Ok(None),
        Edit::Append(_) | Edit::Subtract(_) => Err(invalid_request("a logger's level can only be set or deleted")),
    }
}

fn target(logger: &str) -> &str {
    if logger == ROOT { LogLevels::ROOT } else { logger }
}
