//! The glossary in `assets/terms.js`, for those who show it outside the page.

const SOURCE: &str = include_str!("../assets/terms.js");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Term {
    /// Its names, with commas between them.
    pub names: &'static str,
    pub meaning: &'static str,
}

impl Term {
    pub fn name(self) -> &'static str {
        self.names.split_once(", ").map_or(self.names, |(first, _)| first)
    }
}

/// Returns every term, the most basic first.
pub fn terms() -> impl Iterator<Item = Term> {
    let entries = SOURCE.split('`').nth(1).unwrap_or_default().trim().split("\n\n");
    entries.filter_map(|entry| entry.split_once('\n')).map(|(names, meaning)| Term { names, meaning })
}

/// Returns the terms that a text mentions, in the glossary's order. Of two names that overlap, the longer counts.
pub fn mentioned(text: &str) -> Vec<Term> {
    let words = text.split(|letter: char| !letter.is_alphanumeric() && !"._/=-".contains(letter));
    let words: Vec<_> = words.map(|word| word.trim_end_matches('.')).collect();
    let mut text = format!(" {} ", words.join(" ").to_lowercase());
    let mut names: Vec<_> = terms().flat_map(|term| term.names.split(", ").map(move |name| (name, term))).collect();
    names.sort_by_key(|(name, _)| std::cmp::Reverse(name.len()));
    let mut found = Vec::new();
    for (name, term) in names {
        for form in ["", "s"].map(|ending| format!(" {}{ending} ", name.to_lowercase())) {
            if text.contains(&form) {
                text = text.replace(&form, " | ");
                found.push(term);
            }
        }
    }
    terms().filter(|term| found.contains(term)).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_entry_has_names_of_its_own_and_a_meaning() {
        assert_eq!(terms().count(), SOURCE.split('`').nth(1).unwrap().trim().split("\n\n").count());
        let mut seen = BTreeSet::new();
        for term in terms() {
            assert!(term.meaning.ends_with('.'), "{term:?}");
            assert!(term.names.split(", ").all(|name| seen.insert(name.to_lowercase())), "{term:?}");
        }
    }

    #[test]
    fn only_whole_names_are_found_and_the_longest_wins() {
        let found = mentioned("Leader epochs, unlike a logbook or log.dirs, concern the ISR.");
        assert_eq!(found.iter().map(|term| term.name()).collect::<Vec<_>>(), ["ISR", "leader epoch"]);
    }
}
