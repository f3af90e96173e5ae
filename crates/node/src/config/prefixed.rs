//! Settings for one listener: `listener.name.NAME.setting`, and `listener.name.NAME.MECHANISM.setting`.

use std::collections::BTreeMap;

use highwater_metadata::ConfigMap;
use highwater_metadata::settings::{Kind, Setting, keys};
use highwater_security::sasl::Mechanism;

const PREFIX: &str = "listener.name.";

/// The per-listener settings, by their full names. The type has no `Debug`, because some are secrets.
#[derive(Default)]
pub(super) struct Prefixed(pub BTreeMap<String, String>);

/// Splits `name` into the part between the prefix and the setting, and that setting.
pub(super) fn split(name: &str) -> Option<(&str, &'static Setting)> {
    let rest = name.strip_prefix(PREFIX)?;
    let mut rows = keys::ALL.iter().filter(|row| row.for_listener);
    rows.find_map(|row| Some((rest.strip_suffix(row.name)?.strip_suffix('.')?, *row)))
}

impl Prefixed {
    /// Returns the settings for a listener, or for one of its mechanisms, without their prefix.
    pub fn of(&self, listener: &str, mechanism: Option<Mechanism>) -> ConfigMap {
        let fitting = self.entries().filter(|(_, middle, ..)| is_for(middle, listener, mechanism));
        fitting.map(|(_, _, row, value)| (row.name.to_owned(), value.to_owned())).collect()
    }

    /// Returns the names that are for none of these listeners.
    pub fn unmatched<'a>(&'a self, listeners: &'a [&str]) -> impl Iterator<Item = &'a str> {
        let is_placed = |middle: &str| {
            let mechanisms = || Mechanism::ALL.into_iter().map(Some).chain([None]);
            listeners.iter().any(|listener| mechanisms().any(|mechanism| is_for(middle, listener, mechanism)))
        };
        self.entries().filter(move |(_, middle, ..)| !is_placed(middle)).map(|(name, ..)| name)
    }

    /// Returns each name, with its value unless that is a secret.
    pub fn shown(&self) -> Vec<(String, Option<String>)> {
        let shown = self.entries().map(|(name, _, row, value)| (name, (row.kind != Kind::Secret).then_some(value)));
        shown.map(|(name, value)| (name.to_owned(), value.map(str::to_owned))).collect()
    }

    fn entries(&self) -> impl Iterator<Item = (&str, &str, &'static Setting, &str)> {
        self.0.iter().filter_map(|(name, value)| split(name).map(|(middle, row)| (&**name, middle, row, &**value)))
    }
}

/// Returns whether `middle` names this listener and mechanism. `_`, `-` and `.` count as equal, because they are easily
/// confused in environment variables.
fn is_for(middle: &str, listener: &str, mechanism: Option<Mechanism>) -> bool {
    let plain = |text: &str| text.to_lowercase().replace(['_', '-'], ".");
    plain(middle) == plain(&mechanism.map_or(listener.to_owned(), |mechanism| format!("{listener}.{mechanism}")))
}
