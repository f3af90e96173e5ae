//! Settings for one listener: `listener.name.NAME.setting`, and `listener.name.NAME.MECHANISM.setting`.

use std::collections::BTreeMap;

use highwater_metadata::Overrides;
use highwater_metadata::settings::{Kind, Setting, keys};
use highwater_security::sasl::Mechanism;

const PREFIX: &str = "listener.name.";

/// By their whole names. It has no `Debug`, since some are secrets.
#[derive(Default)]
pub(super) struct Prefixed(pub BTreeMap<String, String>);

/// What lies between the prefix and the setting in `name`, and that setting.
pub(super) fn split(name: &str) -> Option<(&str, &'static Setting)> {
    let rest = name.strip_prefix(PREFIX)?;
    let mut rows = keys::ALL.iter().filter(|row| row.for_listener);
    rows.find_map(|row| Some((rest.strip_suffix(row.name)?.strip_suffix('.')?, *row)))
}

impl Prefixed {
    /// The settings for a listener, or for one of its mechanisms, without their prefix.
    pub fn of(&self, listener: &str, mechanism: Option<Mechanism>) -> Overrides {
        let fitting = self.entries().filter(|(_, middle, ..)| is_for(middle, listener, mechanism));
        fitting.map(|(_, _, row, value)| (row.name.to_owned(), value.to_owned())).collect()
    }

    /// The names that are for none of these listeners.
    pub fn strays<'a>(&'a self, listeners: &'a [&str]) -> impl Iterator<Item = &'a str> {
        let is_placed = |middle: &str| {
            let mechanisms = || Mechanism::ALL.into_iter().map(Some).chain([None]);
            listeners.iter().any(|listener| mechanisms().any(|mechanism| is_for(middle, listener, mechanism)))
        };
        self.entries().filter(move |(_, middle, ..)| !is_placed(middle)).map(|(name, ..)| name)
    }

    /// Each name, with its value unless that is a secret.
    pub fn shown(&self) -> Vec<(String, Option<String>)> {
        let shown = self.entries().map(|(name, _, row, value)| (name, (row.kind != Kind::Secret).then_some(value)));
        shown.map(|(name, value)| (name.to_owned(), value.map(str::to_owned))).collect()
    }

    fn entries(&self) -> impl Iterator<Item = (&str, &str, &'static Setting, &str)> {
        self.0.iter().filter_map(|(name, value)| split(name).map(|(middle, row)| (&**name, middle, row, &**value)))
    }
}

/// In the name of an environment variable, `_`, `-` and `.` are easily confused, so they count as the same.
fn is_for(middle: &str, listener: &str, mechanism: Option<Mechanism>) -> bool {
    let plain = |text: &str| text.to_lowercase().replace(['_', '-'], ".");
    plain(middle) == plain(&mechanism.map_or(listener.to_owned(), |mechanism| format!("{listener}.{mechanism}")))
}
