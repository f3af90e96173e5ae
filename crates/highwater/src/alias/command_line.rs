//! Reads arguments as Kafka's tools do, and writes those of `highwater` commands.

use clap::error::{ContextKind, ErrorKind};
use clap::{Args, Command};

use crate::failure::Failure;

/// Rewrites a tool's name and arguments for clap. Kafka's parser also takes a long option after one dash, and takes
/// the word after an option as its value even if that starts with a dash.
pub fn normalize(tools: &Command, words: Vec<String>) -> Vec<String> {
    let Some(tool) = tools.find_subcommand(&words[0]) else { return words };
    let mut normalized = Vec::new();
    let mut words = words.into_iter();
    while let Some(word) = words.next() {
        let given = word.strip_prefix("--").or(word.strip_prefix('-')).unwrap_or_default();
        let name = given.split('=').next().unwrap_or_default();
        let is_named = |option: &&clap::Arg| {
            option.get_long() == Some(name) || option.get_all_aliases().is_some_and(|all| all.contains(&name))
        };
        let Some(option) = tool.get_arguments().find(is_named) else {
            normalized.push(word);
            continue;
        };
        let is_optional = option.get_num_args().is_some_and(|count| count.min_values() == 0);
        let needs_value = name == given && option.get_action().takes_values() && !is_optional;
        normalized.push(match needs_value.then(|| words.next()).flatten() {
            Some(value) => format!("--{name}={value}"),
            None => format!("--{given}"),
        });
    }
    normalized
}

/// Turns clap's error into one line.
pub fn refusal(error: &clap::Error) -> Failure {
    let lacked = match error.kind() {
        ErrorKind::UnknownArgument => error.get(ContextKind::InvalidArg),
        ErrorKind::InvalidSubcommand => error.get(ContextKind::InvalidSubcommand),
        _ => None,
    };
    if let Some(lacked) = lacked {
        return lacks(lacked);
    }
    let text = error.to_string();
    let first_paragraph: Vec<_> = text.lines().take_while(|line| !line.is_empty()).map(str::trim).collect();
    Failure::usage(first_paragraph.join(" ").trim_start_matches("error: "))
}

pub fn lacks(what: impl std::fmt::Display) -> Failure {
    Failure::Usage(format!("this alias lacks {what}; --help lists what it has"))
}

/// Parses the arguments of a `highwater` command. Each of a user's values must be joined to its option, or follow `--`.
pub fn translate<A: Args>(words: impl IntoIterator<Item = String>) -> Result<A, Failure> {
    let command = A::augment_args(Command::new("highwater").no_binary_name(true));
    command.try_get_matches_from(words).and_then(|found| A::from_arg_matches(&found)).map_err(|error| refusal(&error))
}

/// Reads a property as Java does, where anything but `true` is false.
pub fn is_true(value: &str) -> bool {
    value.trim().eq_ignore_ascii_case("true")
}
