//! Ways to get a password that keep it out of the list of processes and the shell's history.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::Path;

use console::Term;

use super::file::unreadable;
use crate::failure::Failure;
use crate::lines::read_first_line;

const MAX_LINE_BYTES: usize = 64 << 10;

/// Reads the file's first line.
pub fn from_file(path: &Path) -> Result<String, Failure> {
    let line = File::open(path).and_then(|file| read_first_line(file, MAX_LINE_BYTES));
    match line.map_err(|error| unreadable(path, &error))? {
        line if line.is_empty() => {
            Err(Failure::Refused(format!("{} has no password on its first line", path.display())))
        }
        line => Ok(line),
    }
}

/// Asks without echo. Returns `None` if nobody is at a terminal.
pub fn from_terminal(prompt: &str) -> Result<Option<String>, Failure> {
    let terminal = Term::stderr();
    if !terminal.is_term() {
        return Ok(None);
    }
    let typed = terminal.write_str(prompt).and_then(|()| terminal.read_secure_line());
    typed.map(Some).map_err(|error| Failure::Io("ask for the password", error))
}

/// Reads a new password. It is typed twice at a terminal, or else is the first line of standard input.
pub fn new_from_input() -> Result<String, Failure> {
    if io::stdin().is_terminal() {
        return match (from_terminal("New password: ")?, from_terminal("Again: ")?) {
            (Some(first), Some(second)) if first == second => Ok(first),
            (Some(_), Some(_)) => Err(Failure::Refused("the two passwords differ".to_owned())),
            _ => Err(Failure::Refused("cannot ask for the password; pipe it to standard input".to_owned())),
        };
    }
    read_first_line(io::stdin(), MAX_LINE_BYTES)
        .map_err(|error| Failure::Io("read the password from standard input", error))
}
