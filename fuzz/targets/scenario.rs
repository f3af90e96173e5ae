//! Scenario files, and the words of the lab's commands: faults, rates and the places of keys.
//!
//! The input is read as a scenario, and its first line as each of the others.

#![no_main]

use highwater_fuzz::{Hints, assert_one_line, hints, within};
use highwater_lab::internal::{LESSONS, OutputKey, Scenario, check_fault, parse_byte_rate, spell_fault, what_if_query};

const EXTREMES: [&str; 8] =
    ["-1", "2147483648", "18446744073709551615", "1e308s", "99999999999999999h", "é", "\t", "\n"];

const COMMANDS: [&str; 14] = [
    "slow --delay=2s leader:orders/3 controllers --one-way",
    "cut client:billing rack:a",
    "corrupt follower:orders/0",
    "disk-slow coordinator:g transaction-coordinator:t --delay 500ms",
    "power-cut 1 controller",
    "throttle client:billing --rate 1.5MiB/s",
    "drain 2 --undo",
    "add controller",
    "fail produce NOT_ENOUGH_REPLICAS --topic orders --count all",
    "late offset-commit 3s --client=billing --skip 2",
    "on produce --after --count 2 on fetch lose-reply 0",
    "512KiB/s",
    "json:order.id",
    "header:id",
];
/// Spelling a fault out adds words, and a fault may have only so many.
const MAX_FAULT_WORDS: usize = 50;

hints!({
    let steps = |text: &'static str| text.lines().filter(|line| !line.starts_with(['>', '?', '-', '+']));
    let seeds = LESSONS.iter().map(|(_, text)| steps(text).collect::<Vec<_>>().join("\n") + "\n> The end.");
    let words = LESSONS.iter().flat_map(|(_, text)| steps(text)).flat_map(str::split_whitespace);
    let command_words = COMMANDS.iter().flat_map(|command| command.split(' '));
    let words = words.chain(EXTREMES.repeat(20)).chain(command_words.cycle().take(1000));
    Hints::new(seeds.chain(COMMANDS.repeat(3).into_iter().map(str::to_owned)), words)
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let text = String::from_utf8_lossy(data);
    let lines: Vec<_> = text.trim_start_matches('\u{feff}').lines().collect();
    let first_line = lines.first().copied().unwrap_or_default();
    read_fault(first_line);
    read_values(first_line);
    let parsed = within((256 << 10) + 256 * text.len(), || Scenario::parse(&text));
    assert_eq!(Scenario::parse(&format!("\u{feff}{}", text.replace('\n', "\r\n"))), parsed, "as Windows saves it");
    match parsed {
        Ok(scenario) => {
            for step in scenario.chapters.iter().flat_map(|chapter| &chapter.steps) {
                assert!(step.text.split(' ').eq(lines[step.line - 1].split_whitespace()));
            }
        }
        Err(error) => {
            assert_one_line(&error.problem);
            assert!((1..=lines.len().max(1)).contains(&error.line));
            // It is the first mistake: the lines before it are fine, or else lack only a step or an answer.
            let earlier = Scenario::parse(&lines[..error.line - 1].join("\n")).err();
            let lacks = ["there is no step", "a question needs"];
            // Settings and racks are checked last, since a later line can make them right.
            let is_checked_last = |line: &str| matches!(line.split_whitespace().next(), Some("set" | "racks"));
            let earlier = earlier.filter(|earlier| !lines.get(earlier.line - 1).is_some_and(|it| is_checked_last(it)));
            assert!(earlier.is_none_or(|earlier| lacks.iter().any(|it| earlier.problem.starts_with(it))));
        }
    }
});

/// A fault means the same in the spelling that the lab shows.
fn read_fault(text: &str) {
    let spelled = match within((256 << 10) + 256 * text.len(), || spell_fault(text)) {
        Ok(spelled) => spelled,
        Err(error) => return assert_one_line(&error),
    };
    assert_one_line(&spelled);
    let verdict = check_fault(text).inspect_err(|error| assert_one_line(error));
    let query = what_if_query(text).inspect_err(|error| assert_one_line(error));
    // An odd name is shown with escapes, which are not read.
    if !spelled.contains('\\') && text.split_whitespace().count() <= MAX_FAULT_WORDS {
        assert_eq!(spell_fault(&spelled).as_ref(), Ok(&spelled));
        assert_eq!(check_fault(&spelled), verdict);
        assert_eq!(format!("{:?}", what_if_query(&spelled)), format!("{query:?}"));
    }
}

fn read_values(text: &str) {
    match parse_byte_rate(text) {
        Ok(rate) => assert!(rate > 0 && parse_byte_rate(&rate.to_string()) == Ok(rate), "{rate}"),
        Err(error) => assert_one_line(&error),
    }
    if let Ok(place) = text.parse::<OutputKey>() {
        assert_eq!(place.to_string(), text);
    }
}
