//! A check's report as JUnit XML, with a test case for each trial.

use highwater_lab::internal::{CheckReport, TrialReport, TrialResult};

use super::{NotRun, text};

const SUITE: &str = "highwater check";

pub fn document(outcome: &Result<CheckReport, NotRun>) -> String {
    let suite = match outcome {
        Ok(report) => suite(report),
        Err(not_run) => format!(
            "<testsuite name=\"{SUITE}\" tests=\"1\" failures=\"0\" errors=\"1\" skipped=\"0\">\n\
             <testcase classname=\"{SUITE}\" name=\"run\"><error message=\"{}\">{}</error></testcase>\n",
            escape(&not_run.reason),
            escape(&text::not_run(not_run))
        ),
    };
    format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n{suite}</testsuite>\n</testsuites>\n")
}

fn suite(report: &CheckReport) -> String {
    let tests = report.trials.len();
    let failures = report.count(TrialResult::Broken) + report.count(TrialResult::Stuck);
    let skipped = report.count(TrialResult::NotTried);
    let time = seconds(report.trials.iter().map(|trial| trial.milliseconds).sum());
    let cases: String = report.trials.iter().map(|trial| case(report, trial)).collect();
    let stall = escape(&report.longest_stall.as_ref().map(text::stall).unwrap_or_default());
    format!(
        "<testsuite name=\"{SUITE}\" tests=\"{tests}\" failures=\"{failures}\" errors=\"0\" skipped=\"{skipped}\" \
         time=\"{time}\">\n{cases}<system-out>{stall}</system-out>\n"
    )
}

fn case(report: &CheckReport, trial: &TrialReport) -> String {
    let message = escape(&text::detail(trial));
    let body = match trial.result {
        TrialResult::Held => String::new(),
        TrialResult::NotTried => format!("<skipped message=\"{message}\"/>"),
        TrialResult::Broken | TrialResult::Stuck => {
            let lines = escape(&text::failure(trial, report.promise).join("\n"));
            format!("<failure message=\"{message}\">{lines}</failure>")
        }
    };
    let time = seconds(trial.milliseconds);
    format!("<testcase classname=\"{}\" name=\"{}\" time=\"{time}\">{body}</testcase>\n", report.promise, trial.name)
}

fn seconds(milliseconds: u64) -> String {
    format!("{}.{:03}", milliseconds / 1000, milliseconds % 1000)
}

/// Escapes markup, and spells out the characters that XML cannot hold.
fn escape(text: &str) -> String {
    let escaped = text.chars().map(|letter| match letter {
        '&' | '<' | '>' | '"' => format!("&#{};", u32::from(letter)),
        '\n' => letter.to_string(),
        _ if letter.is_control() || matches!(letter, '\u{fffe}' | '\u{ffff}') => letter.escape_default().to_string(),
        _ => letter.to_string(),
    });
    escaped.collect()
}
