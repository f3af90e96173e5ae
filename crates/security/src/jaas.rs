//! Parses JAAS, Java's syntax for the login modules in which Kafka's users give their passwords.

use std::collections::BTreeMap;

use crate::Secret;

/// One entry: `CLASS required name="value" ... ;`.
#[derive(Clone, Debug)]
pub struct Module {
    pub class: String,
    pub options: BTreeMap<String, Secret>,
}

/// A syntax error. It quotes nothing, because any part of the text may be a password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected {expected} at line {line}, column {column}")]
pub struct SyntaxError {
    expected: &'static str,
    line: usize,
    column: usize,
}

const FLAGS: [&str; 4] = ["required", "requisite", "sufficient", "optional"];

impl Module {
    pub fn is_plain(&self) -> bool {
        self.class == "org.apache.kafka.common.security.plain.PlainLoginModule"
    }

    pub fn is_scram(&self) -> bool {
        self.class == "org.apache.kafka.common.security.scram.ScramLoginModule"
    }

    /// Returns the name and the password that its holder logs in with.
    pub fn own_login(&self) -> Option<(&str, &Secret)> {
        Some((self.options.get("username")?.expose(), self.options.get("password")?))
    }

    /// Returns the users that it lets in, with their passwords.
    pub fn users(&self) -> impl Iterator<Item = (&str, &Secret)> {
        self.options.iter().filter_map(|(name, password)| Some((name.strip_prefix("user_")?, password)))
    }
}

/// Reads the value of `sasl.jaas.config`.
pub fn parse_entry(text: &str) -> Result<Module, SyntaxError> {
    let mut reader = Reader { text, rest: text };
    let module = reader.module()?;
    if reader.is_at_end() { Ok(module) } else { Err(reader.expected("nothing after the one login module")) }
}

/// Reads a JAAS file: the modules of each section, by its name.
pub fn parse_file(text: &str) -> Result<BTreeMap<String, Vec<Module>>, SyntaxError> {
    let mut reader = Reader { text, rest: text.trim_start_matches('\u{feff}') };
    let mut sections = BTreeMap::<_, Vec<_>>::new();
    while !reader.is_at_end() {
        let modules = sections.entry(reader.word("a section's name")?).or_default();
        reader.require('{', "{")?;
        while !reader.take('}') {
            modules.push(reader.module()?);
        }
        reader.require(';', "a semicolon after }")?;
    }
    Ok(sections)
}

struct Reader<'a> {
    text: &'a str,
    rest: &'a str,
}

impl Reader<'_> {
    fn module(&mut self) -> Result<Module, SyntaxError> {
        let class = self.word("a login module's class")?;
        let flag = "the word required after the class";
        if !FLAGS.contains(&self.word(flag)?.to_lowercase().as_str()) {
            return Err(self.expected(flag));
        }
        let mut options = BTreeMap::new();
        while !self.take(';') {
            let name = self.word("name=\"value\", or the closing semicolon")?;
            self.require('=', "= after an option's name")?;
            options.insert(name, self.word("an option's value")?.into());
        }
        Ok(Module { class, options })
    }

    /// Reads a quoted string or an unquoted word.
    fn word(&mut self, expected: &'static str) -> Result<String, SyntaxError> {
        if let Some(quote) = ['"', '\''].into_iter().find(|quote| self.take(*quote)) {
            return self.quoted(quote);
        }
        let end = self.rest.find(|c: char| c.is_whitespace() || "=;{}\"'".contains(c)).unwrap_or(self.rest.len());
        let (word, rest) = self.rest.split_at(end);
        self.rest = rest;
        if word.is_empty() { Err(self.expected(expected)) } else { Ok(word.to_owned()) }
    }

    fn quoted(&mut self, quote: char) -> Result<String, SyntaxError> {
        let mut characters = self.rest.chars();
        let mut word = String::new();
        loop {
            match characters.next() {
                None | Some('\n') => return Err(self.expected("a closing quote for the text")),
                Some('\\') => word.extend(characters.next().map(|escaped| match escaped {
                    'n' => '\n',
                    'r' => '\r',
                    't' => '\t',
                    other => other,
                })),
                Some(character) if character == quote => break,
                Some(character) => word.push(character),
            }
        }
        self.rest = characters.as_str();
        Ok(word)
    }

    fn require(&mut self, mark: char, expected: &'static str) -> Result<(), SyntaxError> {
        if self.take(mark) { Ok(()) } else { Err(self.expected(expected)) }
    }

    fn take(&mut self, mark: char) -> bool {
        self.skip_blanks();
        self.rest.strip_prefix(mark).map(|rest| self.rest = rest).is_some()
    }

    fn is_at_end(&mut self) -> bool {
        self.skip_blanks();
        self.rest.is_empty()
    }

    /// Skips whitespace and comments.
    fn skip_blanks(&mut self) {
        loop {
            self.rest = self.rest.trim_start();
            let mut comments = [("//", "\n"), ("/*", "*/")].into_iter();
            let Some((body, end)) = comments.find_map(|(start, end)| Some((self.rest.strip_prefix(start)?, end)))
            else {
                return;
            };
            self.rest = body.split_once(end).map_or("", |(_, rest)| rest);
        }
    }

    fn expected(&self, expected: &'static str) -> SyntaxError {
        let read = &self.text[..self.text.len() - self.rest.len()];
        let column = read.chars().rev().take_while(|character| *character != '\n').count() + 1;
        SyntaxError { expected, line: read.matches('\n').count() + 1, column }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: &str = "org.apache.kafka.common.security.plain.PlainLoginModule";

    #[test]
    fn an_entry_gives_its_own_login_and_its_users() {
        let text = format!(r#"{PLAIN} required username=admin password='p;=' user_admin="p;=" user_a-b = "q\"\\";"#);
        let module = parse_entry(&text).unwrap();
        assert!(module.is_plain());
        assert_eq!(module.own_login().map(|(user, password)| (user, password.expose())), Some(("admin", "p;=")));
        let users: Vec<_> = module.users().map(|(user, password)| (user, password.expose())).collect();
        assert_eq!(users, [("a-b", "q\"\\"), ("admin", "p;=")]);
    }

    #[test]
    fn a_file_has_sections_and_comments() {
        let text = format!("// one\nKafkaServer {{ /* two */\n {PLAIN} required\n user_a=\"//\";\n}};\nClient {{}};");
        let sections = parse_file(&text).unwrap();
        assert_eq!(sections["KafkaServer"][0].options["user_a"].expose(), "//");
        assert!(sections["Client"].is_empty());
    }

    #[test]
    fn an_error_says_where_and_quotes_nothing() {
        let error = |text: &str| parse_entry(text).unwrap_err().to_string();
        assert_eq!(error("C required a=\"hunter2"), "expected a closing quote for the text at line 1, column 15");
        assert_eq!(error("C required a=b\n hunter2;"), "expected = after an option's name at line 2, column 9");
        assert!(error("C required a=b").contains("the closing semicolon"));
        assert!(!format!("{:?}", parse_entry("C required a=hunter2;")).contains("hunter2"));
    }
}
