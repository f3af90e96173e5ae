//! Tells a scenario's story in a terminal, and asks the learner for predictions.

use std::io::{self, IsTerminal};
use std::time::Duration;

use highwater_lab::internal::glossary::Term;
use highwater_lab::internal::{Chapter, Question};
use tokio::io::{AsyncBufReadExt, BufReader, Stdin};
use tokio::time::timeout;

use crate::local::print_line;

const WIDTH: usize = 100;
/// A terminal may have nobody at it. After this long without an answer, a run that is not stepped asks no more.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Narrator {
    input: BufReader<Stdin>,
    is_stepped: bool,
    is_asking: bool,
    /// The index of the learner's answer to the latest question.
    chosen: Option<usize>,
}

impl Narrator {
    pub fn new(is_stepped: bool) -> Self {
        let is_asking = is_stepped || (is_in_foreground() && io::stdout().is_terminal());
        Self { input: BufReader::new(tokio::io::stdin()), is_stepped, is_asking, chosen: None }
    }

    /// Prints what comes before a chapter's steps.
    pub async fn begin(&mut self, chapter: &Chapter) -> io::Result<()> {
        print_line("");
        print_paragraph("", &chapter.narration);
        if !chapter.new_terms.is_empty() {
            print_line("");
            chapter.new_terms.iter().copied().for_each(print_term);
            print_line("");
        }
        let Some(question) = &chapter.question else { return Ok(()) };
        if chapter.new_terms.is_empty() && !chapter.narration.is_empty() {
            print_line("");
        }
        print_paragraph("Predict: ", &question.text);
        (1..).zip(&question.choices).for_each(|(number, choice)| print_paragraph(&format!("  {number}. "), choice));
        self.chosen = self.ask(question).await?;
        print_line("");
        Ok(())
    }

    /// Prints what comes after them.
    pub async fn end(&mut self, chapter: &Chapter) -> io::Result<()> {
        if let Some(Question { choices, right, .. }) = &chapter.question {
            let verdict = match self.chosen {
                None => "The answer: ",
                Some(chosen) if chosen == *right => "As you predicted: ",
                Some(_) => "Not as you predicted. The answer: ",
            };
            print_line("");
            print_paragraph("", &format!("{verdict}{}", choices[*right]));
        }
        if self.is_stepped {
            print_line("\nPress Enter to go on.");
            self.read_line().await?;
        }
        Ok(())
    }

    async fn ask(&mut self, question: &Question) -> io::Result<Option<usize>> {
        while self.is_asking {
            print_line(&format!("Type a number from 1 to {} and Enter, or just Enter to see.", question.choices.len()));
            let line = self.read_line().await?;
            let number = line.trim().trim_end_matches('.').parse::<usize>().ok();
            let number = number.filter(|number| (1..=question.choices.len()).contains(number));
            // Only a person is asked again. A script may feed any line.
            if number.is_some() || line.trim().is_empty() || !io::stdin().is_terminal() {
                return Ok(number.map(|number| number - 1));
            }
        }
        Ok(None)
    }

    async fn read_line(&mut self) -> io::Result<String> {
        let mut line = Vec::new();
        let patience = if self.is_stepped { Duration::MAX } else { PATIENCE };
        self.is_asking &= timeout(patience, self.input.read_until(b'\n', &mut line)).await.unwrap_or(Ok(0))? > 0;
        Ok(String::from_utf8_lossy(&line).into_owned())
    }
}

pub fn print_term(term: Term) {
    print_paragraph("  * ", &format!("{}: {}", term.name(), term.meaning));
}

/// A background job that reads its terminal is stopped.
fn is_in_foreground() -> bool {
    rustix::termios::tcgetpgrp(io::stdin()).is_ok_and(|group| group == rustix::process::getpgrp())
}

/// Prints a wrapped paragraph, whose later lines are indented as far as `lead` is long.
fn print_paragraph(lead: &str, text: &str) {
    let mut line = lead.to_owned();
    for word in text.split_whitespace() {
        if line.len() > lead.len() && line.chars().count() + word.chars().count() >= WIDTH {
            print_line(line.trim_end());
            line = " ".repeat(lead.len());
        }
        line.extend([word, " "]);
    }
    if line.len() > lead.len() {
        print_line(line.trim_end());
    }
}
