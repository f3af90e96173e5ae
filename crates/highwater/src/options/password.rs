//! Ways to get a password that keep it out of the list of processes and the shell's history.

use std::io::{self, BufRead, IsTerminal, Read};
use std::path::Path;

use console::Term;

use super::file::read_text;
use crate::failure::Failure;

const MAX_LINE_BYTES: u64 = 64 << 10;

/// The file's first line.
pub fn from_file(path: &Path) -> Result<String, Failure> {
    Ok(read_text(path)?.lines().next().unwrap_or_default().to_owned())
}

/// Asks without echo. `None` if nobody is at a terminal.
pub fn from_terminal(prompt: &str) -> Result<Option<String>, Failure> {
    let terminal = Term::stderr();
    if !terminal.is_term() {
        return Ok(None);
    }
    let typed = terminal.write_str(prompt).and_then(|()| terminal.read_secure_line());
    typed.map(Some).map_err(|error| Failure::Io("ask for the password", error))
}

/// A new password: typed twice at a terminal, or else the first line of standard input.
pub fn new_from_input() -> Result<String, Failure> {
    if io::stdin().is_terminal() {
        return match (from_terminal("New password: ")?, from_terminal("Again: ")?) {
            (Some(first), Some(second)) if first == second => Ok(first),
            (Some(_), Some(_)) => Err(Failure::Refused("the two passwords differ".to_owned())),
            _ => Err(Failure::Refused("cannot ask for the password; pipe it to standard input".to_owned())),
        };
    }
    let line = io::stdin().lock().take(MAX_LINE_BYTES + 1).lines().next().transpose();
    match line.map_err(|error| Failure::Io("read the password from standard input", error))?.unwrap_or_default() {
        line if line.len() as u64 > MAX_LINE_BYTES => {
            Err(Failure::Refused(format!("the password is longer than {} KiB", MAX_LINE_BYTES >> 10)))
        }
        line => Ok(line),
    }
}
