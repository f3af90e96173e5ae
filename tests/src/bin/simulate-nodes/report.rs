//! What the process of one run tells the process that started it, as lines of text.

use std::collections::BTreeMap;
use std::fmt;

use highwater_tests::whole_nodes::Outcome;

#[derive(Default)]
pub struct Report {
    /// The check that has failed, a colon, and the details.
    pub failure: Option<String>,
    pub simulated_seconds: u64,
    pub acknowledged: u64,
    pub checksum: String,
    /// How often the statement at each `FILE:LINE` has logged.
    pub counts: BTreeMap<String, u64>,
}

impl Report {
    pub fn failed(failure: String) -> Self {
        Self { failure: Some(failure), ..Self::default() }
    }

    /// Returns nothing unless the text has a whole report.
    pub fn parse(text: &str) -> Option<Self> {
        let value = |name: &str| text.lines().find_map(|line| line.strip_prefix(name));
        let count = |line: &str| {
            let (count, place) = line.strip_prefix("Logged: ")?.split_once(' ')?;
            Some((place.to_owned(), count.parse().ok()?))
        };
        Some(Self {
            failure: value("FAILED: ").map(String::from),
            simulated_seconds: value("Simulated seconds: ")?.parse().ok()?,
            acknowledged: value("Acknowledged records: ")?.parse().ok()?,
            checksum: value("Checksum of the trace: ")?.to_owned(),
            counts: text.lines().filter_map(count).collect(),
        })
    }

    pub fn failed_check(&self) -> Option<&str> {
        self.failure.as_ref()?.split(": ").next()
    }
}

impl From<Outcome> for Report {
    fn from(outcome: Outcome) -> Self {
        Self {
            failure: outcome.violation.map(|violation| violation.to_string()),
            simulated_seconds: outcome.simulated.as_secs(),
            acknowledged: outcome.acknowledged as u64,
            checksum: format!("{:016x}", outcome.checksum),
            counts: outcome.counts.into_iter().map(|((file, line), count)| (format!("{file}:{line}"), count)).collect(),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.counts.iter().try_for_each(|(place, count)| writeln!(f, "Logged: {count} {place}"))?;
        writeln!(f, "Simulated seconds: {}", self.simulated_seconds)?;
        writeln!(f, "Acknowledged records: {}", self.acknowledged)?;
        writeln!(f, "Checksum of the trace: {}", self.checksum)?;
        self.failure.iter().try_for_each(|failure| writeln!(f, "FAILED: {}", failure.replace('\n', " ")))
    }
}
