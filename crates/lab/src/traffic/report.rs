//! The verdict on the user's traffic, as data and as text.

use std::fmt;

use highwater_metadata::display::{Count, Text};
use serde::{Deserialize, Serialize};

/// What became of the records and offsets of the user's own clients. It displays as a report, and serializes as
/// `GET /v1/verdict` returns it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TrafficVerdict {
    pub(super) clean: bool,
    /// What went wrong.
    pub findings: Vec<TrafficFinding>,
    /// One sentence for each thing that could not be seen or decided.
    pub gaps: Vec<String>,
    /// How many records the clients sent, counting retries.
    pub records: u64,
    /// How many offsets they committed.
    pub commits: u64,
}

/// Records of one client and one partition that went wrong in one way, for one reason.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TrafficFinding {
    /// What went wrong.
    pub kind: FindingKind,
    /// The `client.id`.
    pub client: String,
    /// The client's library, if it was recognized.
    pub library: Option<String>,
    /// The topic's name.
    pub topic: String,
    /// The partition's index.
    pub partition: i32,
    /// How many records it is about.
    pub records: u64,
    /// The first and last offset of each run of those records, for up to 100 runs. Refused records have none.
    pub offsets: Vec<(i64, i64)>,
    /// The fault that caused it, or "no fault".
    pub cause: String,
    /// The setting or pattern that would have prevented it.
    pub advice: String,
    /// What happened, in a sentence or two.
    pub message: String,
}

/// What a [`TrafficFinding`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FindingKind {
    /// Acknowledged, and not in the log.
    Lost,
    /// Stored again by a retry.
    Duplicated,
    /// Stored by a retry, after a record that was sent later.
    Reordered,
    /// Not acknowledged, not in the log, and never sent again.
    Refused,
    /// Passed by a committed offset, and never fetched.
    Skipped,
}

impl TrafficVerdict {
    /// Returns whether every log could be read, and nothing was found. There may still be [`gaps`](Self::gaps).
    pub fn is_clean(&self) -> bool {
        self.clean
    }
}

impl fmt::Display for TrafficVerdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for finding in &self.findings {
            writeln!(f, "{finding}\n")?;
        }
        let (records, commits) = (Count(self.records as i64, "record"), Count(self.commits as i64, "offset"));
        writeln!(f, "seen         {records} sent, {commits} committed")?;
        for gap in &self.gaps {
            writeln!(f, "not judged   {}", Text(gap))?;
        }
        match self.findings.len() {
            0 if !self.clean => write!(f, "verdict      none, because a log could not be read"),
            0 if !self.gaps.is_empty() => write!(f, "verdict      clean, as far as it could be judged"),
            0 => write!(f, "verdict      clean"),
            count => write!(f, "verdict      {}", Count(count as i64, "finding")),
        }
    }
}

impl fmt::Display for TrafficFinding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let client = if self.client.is_empty() { "without an id" } else { &self.client };
        write!(f, "{:13}{}/{}, client {}", self.kind, Text(&self.topic), self.partition, Text(client))?;
        if let Some(library) = &self.library {
            write!(f, " ({})", Text(library))?;
        }
        write!(f, "\n  what       {}", Text(&self.message))?;
        write!(f, "\n  cause      {}", Text(&self.cause))?;
        write!(f, "\n  advice     {}", Text(&self.advice))
    }
}

impl fmt::Display for FindingKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Lost => "lost",
            Self::Duplicated => "duplicated",
            Self::Reordered => "reordered",
            Self::Refused => "refused",
            Self::Skipped => "skipped",
        })
    }
}
