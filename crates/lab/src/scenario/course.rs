//! The lessons in the order in which to learn them, the terms that each brings in, and the theory that they link to.

use highwater_page::glossary;

use super::{Chapter, Scenario};

macro_rules! lessons {
    ($($unit:literal: [$($name:literal),* $(,)?]),* $(,)?) => {
        /// Each lesson's name and text.
        pub const LESSONS: &[(&str, &str)] =
            &[$($(($name, include_str!(concat!("../../lessons/", $name, ".scenario"))),)*)*];
        /// Each unit's title, and the names of its lessons.
        pub const UNITS: &[(&str, &[&str])] = &[$(($unit, &[$($name),*])),*];
    };
}

macro_rules! manuals {
    ($($name:literal),* $(,)?) => {
        /// The pages of `docs/` that lessons link to. They are in the program, so that a link works wherever it runs.
        const MANUALS: &[(&str, &str)] = &[$(($name, include_str!(concat!("../../theory/", $name)))),*];
    };
}

lessons![
    "Writing": ["partitions-and-order", "keys-and-partitioners", "batching-and-linger"],
    "Storing": ["segments", "retention-and-compaction"],
    "Reading": ["commits-and-crashes", "group-rebalance", "partition-count", "rebalance-protocols"],
    "Keeping copies": [
        "high-watermark",
        "leader-failover",
        "slow-follower",
        "min-insync-replicas",
        "acks",
        "lost-reply",
        "leader-epochs",
        "zombie-leader",
    ],
    "When the copies run out": ["unclean-election-off", "unclean-election-on", "power-cut"],
    "Who decides": ["controller-failover", "raft-election", "lost-quorum"],
    "Transactions": ["open-transaction", "zombie-producer"],
    "Running a cluster": ["drain-broker", "replace-controller"],
    "Grey failures": ["hung-disk", "cut-leader", "deaf-broker"],
];

manuals!["controller.md", "course.md", "groups.md", "replication.md", "storage.md", "transactions.md"];

impl Scenario {
    /// Returns a lesson. Each of its chapters has the terms that no earlier chapter of the course mentions.
    pub fn lesson(name: &str) -> Option<Self> {
        let mut known = Vec::new();
        for (place, (other, text)) in LESSONS.iter().enumerate() {
            let mut lesson = Self::parse(text).expect("a test parses every lesson");
            let mut title = lesson.title.as_str();
            for chapter in &mut lesson.chapters {
                let mut terms = glossary::mentioned(&format!("{}, {}", std::mem::take(&mut title), prose(chapter)));
                terms.retain(|term| !known.contains(term));
                known.extend(terms.iter().copied());
                chapter.new_terms = terms;
            }
            if *other == name {
                return Some(Self { next_lesson: LESSONS.get(place + 1).map(|(next, _)| *next), ..lesson });
            }
        }
        None
    }
}

/// Returns the section that a link such as `replication.md#the-leader-dies` names, with its heading and subsections.
pub fn theory(link: &str) -> Option<&'static str> {
    let (file, wanted) = link.split_once('#')?;
    let (_, text) = MANUALS.iter().find(|(name, _)| *name == file)?;
    let mut headings = Vec::new();
    let mut offset = 0;
    let mut is_code = false;
    for line in text.split_inclusive('\n') {
        is_code ^= line.starts_with("```");
        let title = line.trim_start_matches('#');
        if !is_code && title.len() < line.len() {
            headings.push((offset, line.len() - title.len(), anchor(title)));
        }
        offset += line.len();
    }
    let mut rest = headings.into_iter().skip_while(|(_, _, anchor)| anchor != wanted);
    let (start, depth, _) = rest.next()?;
    let end = rest.find(|(_, other, _)| *other <= depth).map_or(text.len(), |(end, ..)| end);
    Some(text[start..end].trim_end())
}

/// Returns a heading's anchor, as GitHub makes it.
fn anchor(title: &str) -> String {
    let kept = title.trim().chars().filter(|letter| letter.is_alphanumeric() || " -_".contains(*letter));
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}

fn prose(chapter: &Chapter) -> String {
    let asked = chapter.question.iter().flat_map(|question| question.choices.iter().chain([&question.text]));
    asked.chain([&chapter.narration]).map(String::as_str).collect::<Vec<_>>().join(", ")
}
