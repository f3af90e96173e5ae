//! Scenario files.

#![no_main]

use highwater_fuzz::{Hints, assert_one_line, hints, within};
use highwater_lab::internal::{LESSONS, Scenario};

const EXTREMES: [&str; 8] =
    ["-1", "2147483648", "18446744073709551615", "1e308s", "99999999999999999h", "é", "\t", "\n"];

hints!({
    let steps = |text: &'static str| text.lines().filter(|line| !line.starts_with(['>', '?', '-', '+']));
    let seeds = LESSONS.iter().map(|(_, text)| steps(text).collect::<Vec<_>>().join("\n") + "\n> The end.");
    let words = LESSONS.iter().flat_map(|(_, text)| steps(text)).flat_map(str::split_whitespace);
    Hints::new(seeds, words.chain(EXTREMES.repeat(20)))
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let text = String::from_utf8_lossy(data);
    let lines: Vec<_> = text.trim_start_matches('\u{feff}').lines().collect();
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
            assert!(earlier.is_none_or(|earlier| lacks.iter().any(|it| earlier.problem.starts_with(it))));
        }
    }
});
