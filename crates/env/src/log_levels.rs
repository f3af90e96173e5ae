//! The levels at which a node logs, which can change while it runs.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;

/// The level of each target that has one of its own. It applies to every target that begins with that one.
pub type TargetLevels = BTreeMap<String, LevelFilter>;

/// A node's log levels. The owner of the process [connects](Self::connect) them to its output.
#[derive(Default)]
pub struct LogLevels(Mutex<State>);

type Apply = Box<dyn Fn(&TargetLevels) + Send>;

#[derive(Default)]
struct State {
    levels: TargetLevels,
    apply: Option<Apply>,
}

impl LogLevels {
    /// The target that all of Highwater's own targets begin with.
    pub const ROOT: &str = "highwater";

    /// Sets the levels that are in force, and the function that is called with all of them after each change.
    pub fn connect(&self, levels: TargetLevels, apply: impl Fn(&TargetLevels) + Send + 'static) {
        *self.0.lock() = State { levels, apply: Some(Box::new(apply)) };
    }

    pub fn level(&self, target: &str) -> LevelFilter {
        // Of the targets that this one begins with, the longest sorts last.
        let state = self.0.lock();
        let nearest = state.levels.iter().rfind(|(prefix, _)| target.starts_with(prefix.as_str()));
        nearest.map_or(LevelFilter::OFF, |(_, level)| *level)
    }

    /// Gives a target a level of its own, or takes that away.
    pub fn set(&self, target: &str, level: Option<LevelFilter>) {
        let mut state = self.0.lock();
        match level {
            Some(level) => state.levels.insert(target.to_owned(), level),
            None => state.levels.remove(target),
        };
        if let Some(apply) = &state.apply {
            apply(&state.levels);
        }
    }
}
