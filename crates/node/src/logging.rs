//! The node's own output, and changes of its level while the node runs.

use std::env;
use std::io::{self, IsTerminal};
use std::sync::Arc;

use highwater_env::{Host, LogLevels};
use highwater_metadata::NodeId;
use highwater_metadata::settings::{Settings, keys};
use tracing::warn;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

use crate::roles::Roles;

/// The filter of the process's output.
pub(crate) struct LogFilter {
    initial: Targets,
    handle: reload::Handle<Targets, Registry>,
}

/// Prints Highwater's own messages to standard error. Those of its libraries, which report every failed attempt to
/// reach a peer, appear only if `RUST_LOG` asks for them.
pub(crate) fn start(settings: &Settings) -> LogFilter {
    let more = env::var("RUST_LOG").unwrap_or_default();
    let (initial, ignored) = log_filter(&settings.get(keys::LOGGING_LEVEL), &more);
    let (filter, handle) = reload::Layer::new(initial.clone());
    let registry = tracing_subscriber::registry().with(filter);
    let logger = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    if settings.get(keys::LOGGING_FORMAT) == "json" {
        registry.with(logger.json().flatten_event(true)).init();
    } else {
        let has_colors = io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none();
        registry.with(logger.with_target(false).with_ansi(has_colors)).init();
    }
    for directive in ignored {
        warn!("ignoring {directive:?} in RUST_LOG; use a level, or a target and a level such as openraft=debug");
    }
    LogFilter { initial, handle }
}

impl LogFilter {
    /// Makes the filter follow the changes of `levels`.
    pub fn follow(self, levels: &LogLevels) {
        let Self { initial, handle } = self;
        let of_others = initial.default_level().map_or_else(Targets::new, |level| Targets::new().with_default(level));
        levels.connect(initial.into_iter().collect(), move |levels| {
            let filter = of_others.clone().with_targets(levels.clone());
            handle.reload(filter).expect("the subscriber lasts as long as the process");
        });
    }
}

/// Applies each change of the node's effective `logging.level`. In between, a client may set the root logger's level.
pub(crate) async fn follow_setting(host: Arc<Host>, roles: Arc<Roles>, id: NodeId, settings: Arc<Settings>) {
    let mut level = settings.get(keys::LOGGING_LEVEL);
    let mut seen = Arc::default();
    loop {
        seen = match (roles.broker.get(), roles.controller.get()) {
            (Some(broker), _) => broker.settings_changed(&seen).await,
            (None, Some(controller)) => controller.settings_changed(&seen).await,
            (None, None) => unreachable!("a node has a role"),
        };
        let wanted = seen.settings_of(id, &settings).get(keys::LOGGING_LEVEL);
        if wanted != level {
            level = wanted;
            host.log_levels.set(LogLevels::ROOT, Some(level.parse().expect("each choice is a level")));
        }
    }
}

/// Returns the filter for Highwater's own level and the directives of `RUST_LOG`, and the directives that are invalid.
fn log_filter<'a>(level: &str, more: &'a str) -> (Targets, Vec<&'a str>) {
    let directives = more.split(',').map(str::trim).filter(|directive| !directive.is_empty());
    let (valid, invalid): (Vec<_>, _) = directives.partition(|directive| directive.parse::<Targets>().is_ok());
    let own = format!("{}={level}", LogLevels::ROOT);
    let filter = [&[own.as_str()], &valid[..]].concat().join(",").parse().expect("each directive is valid");
    (filter, invalid)
}

#[cfg(test)]
mod tests {
    use tracing::Level;

    use super::*;

    #[test]
    fn rust_log_adds_to_the_configured_level() {
        let (filter, _) = log_filter("info", "");
        assert!(filter.would_enable("highwater_broker::api", &Level::INFO));
        assert!(!filter.would_enable("highwater_broker::api", &Level::DEBUG));
        assert!(!filter.would_enable("openraft", &Level::ERROR));

        let (filter, ignored) = log_filter("info", "openraft=debug, h2=loud,highwater=trace");
        assert!(filter.would_enable("openraft::core", &Level::DEBUG));
        assert!(filter.would_enable("highwater_log", &Level::TRACE));
        assert_eq!(ignored, ["h2=loud"]);
    }
}
