//! A question that asks the learner to predict what a chapter's steps will show.

use super::LineError;

const MAX_CHOICES: usize = 5;

#[derive(Clone, Debug, PartialEq)]
pub struct Question {
    pub text: String,
    pub choices: Vec<String>,
    /// The index of the right choice.
    pub right: usize,
}

/// A question whose lines are still being read.
pub(super) struct Draft {
    line: usize,
    text: String,
    choices: Vec<(String, bool)>,
}

impl Draft {
    pub fn new(line: usize, text: &str) -> Self {
        Self { line, text: text.to_owned(), choices: Vec::new() }
    }

    /// Takes a further line of the question, or a choice. Returns whether the line was one.
    pub fn extend(&mut self, line: &str) -> bool {
        match line.split_at_checked(1).map(|(sign, text)| (sign, text.trim())) {
            Some(("?", text)) if self.choices.is_empty() => self.text.extend([" ", text]),
            Some((sign @ ("-" | "+"), text)) => self.choices.push((text.to_owned(), sign == "+")),
            _ => return false,
        }
        true
    }

    pub fn finish(self) -> Result<Question, LineError> {
        let (choices, marks): (Vec<String>, Vec<bool>) = self.choices.into_iter().unzip();
        let is_whole = (2..=MAX_CHOICES).contains(&choices.len())
            && choices.iter().chain([&self.text]).all(|text| !text.trim().is_empty());
        match marks.iter().position(|is_right| *is_right) {
            Some(right) if is_whole && !marks[right + 1..].contains(&true) => {
                Ok(Question { text: self.text, choices, right })
            }
            _ => Err(LineError {
                line: self.line,
                problem: format!(
                    "a question needs its text and 2 to {MAX_CHOICES} answers below it: \"+ TEXT\" for the right one, \
                     and \"- TEXT\" for each other"
                ),
            }),
        }
    }
}
