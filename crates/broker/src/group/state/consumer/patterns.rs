//! Subscriptions by pattern, and the topics that each matches.
//!
//! Matching goes in steps of bounded work, so that neither many topics nor a costly pattern holds up other groups.
//! The groups of a shard share the work of one step in each poll.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use highwater_metadata::MetadataImage;
use regex_lite::{Regex, RegexBuilder};

use crate::group::state::TopicName;
use crate::group::state::memory::{entry, node};

const MAX_PATTERN_BYTES: usize = 4096;
/// Matching takes time in proportion to the size of the compiled pattern, and memory also to its number of groups.
const MAX_COMPILED_BYTES: usize = 128 << 10;
const MAX_GROUPS: usize = 256;
/// A pattern's weight is its compiled size in these units, rounded up to a power of two.
const WEIGHT_BYTES: usize = 4 << 10;
/// The work of one step. Trying a name costs its length times the pattern's weight.
pub const MATCHING_STEP_WORK: usize = 4096;
pub const MATCHING_STEP_INTERVAL: Duration = Duration::from_millis(2);
/// Compiling a pattern counts as trying a name of this length, and one byte more for each of its groups.
const COMPILE_COST: usize = 64;

/// The memory of a match. The name itself belongs to the metadata image.
pub const MATCH_BYTES: usize = entry::<TopicName, ()>();

#[derive(Debug, Default)]
pub struct Patterns {
    patterns: BTreeMap<Arc<str>, Pattern>,
    matches: usize,
}

#[derive(Debug)]
struct Pattern {
    subscribers: usize,
    matches: BTreeSet<TopicName>,
    /// While a scan of all topics is under way, it has yet to try those from here on.
    untried: Option<Bound<TopicName>>,
    /// Whether the first scan has ended.
    is_scanned: bool,
    /// Whether another scan must follow. One that started over at each change might never end.
    needs_rescan: bool,
    /// These were created or deleted since they were tried.
    changed: BTreeSet<TopicName>,
}

/// Checks that a pattern is valid and within the limits. The error is a message for the client.
pub fn check_pattern(pattern: &str) -> Result<(), String> {
    compile(pattern).map(drop)
}

impl Patterns {
    pub fn add_subscriber(&mut self, pattern: &Arc<str>) {
        let new = || Pattern {
            subscribers: 0,
            matches: BTreeSet::new(),
            untried: Some(Bound::Unbounded),
            is_scanned: false,
            needs_rescan: false,
            changed: BTreeSet::new(),
        };
        self.patterns.entry(pattern.clone()).or_insert_with(new).subscribers += 1;
    }

    pub fn remove_subscriber(&mut self, text: &str) {
        let Some(pattern) = self.patterns.get_mut(text) else { return };
        pattern.subscribers -= 1;
        if pattern.subscribers == 0 {
            self.matches -= pattern.matches.len();
            self.patterns.remove(text);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    /// Returns whether every pattern has been tried on every topic.
    pub fn is_settled(&self) -> bool {
        self.patterns.values().all(Pattern::is_settled)
    }

    /// Returns whether every pattern has its matches, except perhaps for topics that have changed lately.
    pub fn is_scanned(&self) -> bool {
        self.patterns.values().all(|pattern| pattern.is_scanned)
    }

    pub fn is_match(&self, pattern: &str, topic: &str) -> bool {
        self.patterns.get(pattern).is_some_and(|pattern| pattern.matches.contains(topic))
    }

    pub fn matches(&self, pattern: &str) -> impl Iterator<Item = &TopicName> + use<'_> {
        self.patterns.get(pattern).into_iter().flat_map(|pattern| &pattern.matches)
    }

    pub fn all_matches(&self) -> impl Iterator<Item = &TopicName> {
        self.patterns.values().flat_map(|pattern| &pattern.matches)
    }

    pub fn match_count(&self) -> usize {
        self.matches
    }

    pub fn bytes(&self) -> usize {
        let each = node::<Arc<str>, Pattern>() + 2 * node::<TopicName, ()>();
        self.patterns.len() * each + self.matches * MATCH_BYTES
    }

    /// Notes topics that were created, deleted or changed.
    pub fn handle_changed_topics(&mut self, names: &BTreeSet<TopicName>) {
        /// Rather than remember more names than this, a pattern is tried on all topics again.
        const MAX_CHANGED: usize = 8;
        for pattern in self.patterns.values_mut() {
            if pattern.changed.len() + names.len() <= MAX_CHANGED {
                pattern.changed.extend(names.iter().cloned());
            } else {
                pattern.changed.clear();
                pattern.needs_rescan = true;
            }
        }
    }

    /// Matches until the `work` is used up, and returns whether some pattern has come to the end of its topics.
    pub fn advance(&mut self, image: &MetadataImage, work: &mut usize) -> bool {
        // Rescans begin together, so that those of one pattern cannot keep another from its turn.
        if self.patterns.values().all(|pattern| pattern.untried.is_none()) {
            for pattern in self.patterns.values_mut() {
                pattern.untried = std::mem::take(&mut pattern.needs_rescan).then_some(Bound::Unbounded);
            }
        }
        let mut has_ended = false;
        for (text, pattern) in self.patterns.iter_mut().filter(|(_, pattern)| pattern.has_topics_to_try()) {
            if *work == 0 {
                break;
            }
            self.matches -= pattern.matches.len();
            has_ended |= pattern.advance(text, image, work);
            self.matches += pattern.matches.len();
        }
        has_ended
    }
}

impl Pattern {
    fn is_settled(&self) -> bool {
        !self.has_topics_to_try() && !self.needs_rescan
    }

    fn has_topics_to_try(&self) -> bool {
        self.untried.is_some() || !self.changed.is_empty()
    }

    /// Tries at least one topic, and returns whether that has ended a scan or settled the pattern.
    fn advance(&mut self, text: &str, image: &MetadataImage, work: &mut usize) -> bool {
        // A stored pattern that this release cannot compile matches nothing.
        let (regex, weight) = compile(text).map_or((None, 1), |(regex, weight)| (Some(regex), weight));
        *work = work.saturating_sub((COMPILE_COST + regex.as_ref().map_or(0, Regex::captures_len)) * weight);
        let was_scanning = self.untried.is_some();
        while let Some(name) = self.next_in_scan(image).or_else(|| self.changed.pop_first()) {
            *work = work.saturating_sub(name.len() * weight);
            if image.topic_ids.contains_key(&name) && regex.as_ref().is_some_and(|regex| regex.is_match(&name)) {
                self.matches.insert(name);
            } else {
                self.matches.remove(&name);
            }
            if *work == 0 {
                break;
            }
        }
        let has_ended_scan = was_scanning && self.untried.is_none();
        if has_ended_scan {
            self.is_scanned = true;
            // A scan does not come across deleted topics.
            self.matches.retain(|name| image.topic_ids.contains_key(name));
        }
        has_ended_scan || self.is_settled()
    }

    fn next_in_scan(&mut self, image: &MetadataImage) -> Option<TopicName> {
        let (name, _) = image.topic_ids.range_from(self.untried.take()?.as_ref()).next()?;
        self.untried = Some(Bound::Excluded(name.clone()));
        Some(name.clone())
    }
}

/// Returns the compiled pattern and its weight. As in Kafka, it must match the whole name.
fn compile(pattern: &str) -> Result<(Regex, usize), String> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(format!("it has {} bytes, and the limit is {MAX_PATTERN_BYTES}", pattern.len()));
    }
    let pattern = expand_quotes(pattern);
    let build = |it: &str, limit| RegexBuilder::new(it).size_limit(limit).build().map_err(|it| it.to_string());
    // The pattern is first checked by itself, since an unbalanced one could become valid inside the group.
    if build(&pattern, MAX_COMPILED_BYTES)?.captures_len() > MAX_GROUPS + 1 {
        return Err(format!("it has more than {MAX_GROUPS} groups"));
    }
    let whole = format!("^(?:{pattern})$");
    // The library tells the compiled size only by refusing a limit.
    let mut limit = WEIGHT_BYTES;
    loop {
        match build(&whole, limit) {
            Err(_) if limit < MAX_COMPILED_BYTES => limit *= 2,
            built => return built.map(|regex| (regex, limit / WEIGHT_BYTES)),
        }
    }
}

/// Replaces RE2's `\Q...\E`, which Java's `Pattern.quote` writes, with the escaped text.
fn expand_quotes(mut rest: &str) -> String {
    let mut expanded = String::new();
    while let Some((plain, escaped)) = rest.split_once('\\') {
        expanded.push_str(plain);
        if let Some(quote) = escaped.strip_prefix('Q') {
            let literal;
            (literal, rest) = quote.split_once("\\E").unwrap_or((quote, ""));
            expanded.push_str(&regex_lite::escape(literal));
        } else {
            let character;
            (character, rest) = escaped.split_at(escaped.chars().next().map_or(0, char::len_utf8));
            expanded.extend(["\\", character]);
        }
    }
    expanded + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names_and_may_quote() {
        let matches = |pattern, name| compile(pattern).unwrap().0.is_match(name);
        assert!(matches("a|b.*", "bc") && !matches("a|b.*", "ab") && matches("(^a.*)|(^b)", "ab"));
        assert!(matches(r"\Qa.b\E\d", "a.b1") && !matches(r"\Qa.b", "axb") && !matches(r"\\Qa", "a"));
    }

    #[test]
    fn a_short_pattern_that_compiles_to_much_weighs_much() {
        assert_eq!(["orders-.*", "(?:.?){1000}"].map(|pattern| compile(pattern).unwrap().1), [1, 32]);
    }

    #[test]
    fn a_malformed_or_huge_pattern_is_refused() {
        for pattern in ["a(", "a)|(b", r"a\", "(?=a)", "(a{999}){999}", &"a".repeat(5000), &"()".repeat(300)] {
            assert!(check_pattern(pattern).is_err(), "{pattern}");
        }
    }
}
