//! Printing: results go to standard output, remarks and progress to standard error.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use comfy_table::{Table, presets};
use highwater_metadata::display::Text;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::failure::Failure;

/// Prints a result as one line of JSON, or as text.
pub fn show<T: Serialize>(json: bool, result: &T, text: impl FnOnce(&T) -> String) -> Result<(), Failure> {
    print(&if json { json_line(result) } else { text(result) })
}

/// Formats JSON with all control characters escaped. JSON allows some of them raw, and a terminal would act on them.
pub fn json_line(value: &impl Serialize) -> String {
    let json = serde_json::to_string(value).expect("results have only strings as keys");
    json.chars().fold(String::with_capacity(json.len()), |mut line, letter| {
        if letter.is_control() {
            line += &format!("\\u{:04x}", u32::from(letter));
        } else {
            line.push(letter);
        }
        line
    })
}

/// Prints to standard output. A closed pipe, as with `head`, is not an error.
pub fn print(text: &str) -> Result<(), Failure> {
    match text.lines().try_for_each(|line| writeln!(io::stdout(), "{line}")) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Failure::Io("write the output", error)),
        _ => Ok(()),
    }
}

pub fn remark(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", Text(&text.to_string()));
}

/// Formats columns without borders, so that `awk` and `grep` can read them.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| Text(&cell).to_string())));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// Formats a list as one cell without spaces, or as a dash if it is empty.
pub fn cell(items: impl IntoIterator<Item: Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "-".to_owned() } else { items.join(",") }
}

/// A bar on a terminal. In a log, each report that differs from the last is a line.
pub struct Progress {
    bar: ProgressBar,
    last: String,
}

impl Progress {
    pub fn new(total: u64) -> Self {
        let style = ProgressStyle::with_template("{bar:24} {msg}").expect("the template is valid");
        Self { bar: ProgressBar::new(total).with_style(style), last: String::new() }
    }

    pub fn report(&mut self, done: u64, message: String) {
        if io::stderr().is_terminal() {
            self.bar.set_position(done);
            self.bar.set_message(message);
        } else if message != self.last {
            remark(&message);
            self.last = message;
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
