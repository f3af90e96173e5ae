//! Subscriptions by pattern, and the topics that each matches.
//!
//! Matching goes in steps of bounded work, so that neither many topics nor a costly pattern holds up other groups.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use highwater_metadata::MetadataImage;
use regex_lite::{Regex, RegexBuilder};

use crate::group::state::TopicName;
use crate::group::state::memory::{entry, node};

const MAX_PATTERN_BYTES: usize = 4096;
/// Matching takes time in proportion to the size of the compiled pattern, and memory also to its number of groups.
const MAX_COMPILED_BYTES: usize = 128 << 10;
const MAX_GROUPS: usize = 256;
/// One step matches names of about this many bytes in all.
const STEP_BYTES: usize = 4096;
/// Compiling a pattern counts as matching this many bytes.
const COMPILE_COST: usize = 256;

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
    /// The topics from here on have never been tried.
    untried: Option<Bound<TopicName>>,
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
                self.matches -= std::mem::take(&mut pattern.matches).len();
                pattern.changed.clear();
                pattern.untried = Some(Bound::Unbounded);
            }
        }
    }

    /// Does one step of matching.
    pub fn advance(&mut self, image: &MetadataImage) {
        let mut spent = 0;
        for (text, pattern) in self.patterns.iter_mut().filter(|(_, pattern)| !pattern.is_settled()) {
            if spent >= STEP_BYTES {
                return;
            }
            spent += COMPILE_COST;
            // A stored pattern that this release cannot compile matches nothing.
            let regex = compile(text).ok();
            self.matches -= pattern.matches.len();
            while let Some(name) = pattern.next_to_try(image) {
                spent += name.len();
                if image.topic_ids.contains_key(&name) && regex.as_ref().is_some_and(|regex| regex.is_match(&name)) {
                    pattern.matches.insert(name);
                } else {
                    pattern.matches.remove(&name);
                }
                if spent >= STEP_BYTES {
                    break;
                }
            }
            self.matches += pattern.matches.len();
        }
    }
}

impl Pattern {
    fn is_settled(&self) -> bool {
        self.untried.is_none() && self.changed.is_empty()
    }

    fn next_to_try(&mut self, image: &MetadataImage) -> Option<TopicName> {
        self.changed.pop_first().or_else(|| {
            let (name, _) = image.topic_ids.range((self.untried.take()?, Bound::Unbounded)).next()?;
            self.untried = Some(Bound::Excluded(name.clone()));
            Some(name.clone())
        })
    }
}

/// As in Kafka, the pattern must match the whole name.
fn compile(pattern: &str) -> Result<Regex, String> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(format!("it has {} bytes, and the limit is {MAX_PATTERN_BYTES}", pattern.len()));
    }
    let pattern = expand_quotes(pattern);
    let build = |it: &str| RegexBuilder::new(it).size_limit(MAX_COMPILED_BYTES).build().map_err(|it| it.to_string());
    // The pattern is first checked by itself, since an unbalanced one could become valid inside the group.
    if build(&pattern)?.captures_len() > MAX_GROUPS + 1 {
        return Err(format!("it has more than {MAX_GROUPS} groups"));
    }
    build(&format!("^(?:{pattern})$"))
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
        let matches = |pattern, name| compile(pattern).unwrap().is_match(name);
        assert!(matches("a|b.*", "bc") && !matches("a|b.*", "ab") && matches("(^a.*)|(^b)", "ab"));
        assert!(matches(r"\Qa.b\E\d", "a.b1") && !matches(r"\Qa.b", "axb") && !matches(r"\\Qa", "a"));
    }

    #[test]
    fn a_malformed_or_huge_pattern_is_refused() {
        for pattern in ["a(", "a)|(b", r"a\", "(?=a)", "(a{999}){999}", &"a".repeat(5000), &"()".repeat(300)] {
            assert!(check_pattern(pattern).is_err(), "{pattern}");
        }
    }
}
