//! `ssl.principal.mapping.rules`, which turn a certificate's subject into a user name.

use std::str::FromStr;

use regex_lite::Regex;

/// The mapping rules, of which the first that matches applies. The default keeps every subject as it is.
#[derive(Clone, Debug)]
pub struct PrincipalRules(Vec<Rule>);

#[derive(Debug, thiserror::Error)]
pub enum RuleError {
    #[error("{0:?} is neither DEFAULT nor RULE:pattern/replacement/ with L, U or nothing after it")]
    Form(String),
    #[error("{0:?} is not a pattern that Highwater can use: {1}")]
    Pattern(String, regex_lite::Error),
}

#[derive(Clone, Debug)]
enum Rule {
    Keep,
    Replace { pattern: Regex, replacement: String, recase: fn(&str) -> String },
}

impl PrincipalRules {
    /// Maps a subject to a user name, or returns `None` if no rule matches.
    pub fn apply(&self, subject: &str) -> Option<String> {
        self.0.iter().find_map(|rule| match rule {
            Rule::Keep => Some(subject.to_owned()),
            Rule::Replace { pattern, replacement, recase } => {
                let mut user = String::new();
                pattern.captures(subject)?.expand(replacement, &mut user);
                Some(recase(&user))
            }
        })
    }
}

impl Default for PrincipalRules {
    fn default() -> Self {
        Self(vec![Rule::Keep])
    }
}

impl FromStr for PrincipalRules {
    type Err = RuleError;

    fn from_str(mut text: &str) -> Result<Self, RuleError> {
        let mut rules = Vec::new();
        loop {
            text = text.trim_start_matches(|c: char| c == ',' || c.is_whitespace());
            if text.is_empty() {
                return Ok(if rules.is_empty() { Self::default() } else { Self(rules) });
            }
            let (rule, rest) = take_rule(text)?;
            rules.push(rule);
            text = rest;
        }
    }
}

fn take_rule(text: &str) -> Result<(Rule, &str), RuleError> {
    if let Some(rest) = text.strip_prefix("DEFAULT") {
        return Ok((Rule::Keep, rest));
    }
    let form = || RuleError::Form(text.to_owned());
    let (pattern, rest) = text.strip_prefix("RULE:").and_then(until_slash).ok_or_else(form)?;
    let (replacement, rest) = until_slash(rest).ok_or_else(form)?;
    let (case, rest) = rest.split_once(',').unwrap_or((rest, ""));
    let recase = match case.trim() {
        "" => str::to_owned,
        "L" => str::to_lowercase,
        "U" => str::to_uppercase,
        _ => return Err(form()),
    };
    // The pattern is checked alone first, or a stray bracket in it could undo the anchors.
    let whole = Regex::new(pattern).and_then(|_| Regex::new(&format!("^(?:{pattern})$")));
    let pattern = whole.map_err(|error| RuleError::Pattern(pattern.to_owned(), error))?;
    Ok((Rule::Replace { pattern, replacement: from_java(replacement), recase }, rest))
}

/// Splits at the first slash that has no backslash before it.
fn until_slash(text: &str) -> Option<(&str, &str)> {
    let mut escaped = false;
    text.split_once(|character| {
        let ends = character == '/' && !escaped;
        escaped = character == '\\' && !escaped;
        ends
    })
}

/// Converts a replacement from Java's syntax, which ends a group's number at the first other character, and escapes
/// with a backslash.
fn from_java(replacement: &str) -> String {
    let mut characters = replacement.chars().peekable();
    let mut ours = String::new();
    while let Some(character) = characters.next() {
        match character {
            '\\' => ours.extend(characters.next().map(|escaped| escaped.to_string().replace('$', "$$"))),
            '$' if characters.peek().is_some_and(char::is_ascii_digit) => {
                let number: String = std::iter::from_fn(|| characters.next_if(char::is_ascii_digit)).collect();
                ours.push_str(&format!("${{{number}}}"));
            }
            other => ours.push(other),
        }
    }
    ours
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rule_that_matches_the_whole_subject_names_the_user() {
        let text = r"RULE:^CN=(.*?),OU=Service.*$/$1_svc/U, RULE:CN=(a\/b),O=(.*)/$1@$2/ ,RULE:CN=(\w+)/$1/L";
        let rules: PrincipalRules = text.parse().unwrap();
        assert_eq!(rules.apply("CN=app,OU=Service,O=X").as_deref(), Some("APP_SVC"));
        assert_eq!(rules.apply("CN=a/b,O=X").as_deref(), Some("a/b@X"));
        assert_eq!(rules.apply("CN=Root").as_deref(), Some("root"));
        assert_eq!(rules.apply("CN=root,O=Other"), None);
        let rules: PrincipalRules = format!("{text},DEFAULT").parse().unwrap();
        assert_eq!(rules.apply("CN=root,O=Other").as_deref(), Some("CN=root,O=Other"));
    }

    #[test]
    fn a_malformed_rule_is_refused() {
        for text in ["RULE:a/b", "RULE:a/b/X", "rule:a/b/", "RULE:(/b/", "RULE:a)|(b/c/"] {
            assert!(text.parse::<PrincipalRules>().is_err(), "{text}");
        }
    }
}
