//! A check's report, for a terminal.

use highwater_lab::internal::{CheckReport, Promise, Stall, TrialReport, TrialResult};
use highwater_metadata::display::{Count, Excerpt, List, Seconds, Text};

use super::NotRun;
use crate::output::table;

const MAX_KEYS_SHOWN: usize = 6;

pub fn report(report: &CheckReport) -> String {
    let rows =
        report.trials.iter().map(|trial| [trial.name.to_owned(), result(trial.result).to_owned(), detail(trial)]);
    let mut parts = vec![table(["TRIAL", "RESULT", "RECORDS"], rows)];
    for trial in report.trials.iter().filter(|trial| trial.result.is_failure()) {
        let lines = failure(trial, report.promise).into_iter().map(|line| format!("\n  {line}"));
        parts.push(format!("{}: {}{}", trial.name, trial.description, lines.collect::<String>()));
    }
    parts.extend(report.longest_stall.as_ref().map(stall));
    if report.unmatched > 0 {
        let records = Count(report.unmatched as i64, "record");
        parts.push(format!("Ignored: {records} in the output with no key that was fed."));
    }
    parts.push(conclusion(report));
    parts.join("\n\n")
}

pub fn not_run(not_run: &NotRun) -> String {
    let lines = [format!("error: {}", Text(&not_run.reason))].into_iter().chain(quoted(&not_run.service_output));
    lines.map(|line| line + "\n").collect()
}

/// Returns the counts of a trial, or why it has none.
pub fn detail(trial: &TrialReport) -> String {
    let reason = trial.reason.clone();
    if trial.result == TrialResult::NotTried {
        return reason.unwrap_or_default();
    }
    let count = |keys: &[String], what| (!keys.is_empty()).then(|| format!("{} {what}", keys.len()));
    let fed = Some(format!("{} fed", trial.records));
    let parts = [fed, count(&trial.lost, "lost"), count(&trial.duplicated, "duplicated"), reason];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// Returns the lines that explain a failed trial.
pub fn failure(trial: &TrialReport, promise: Promise) -> Vec<String> {
    let mut lines = Vec::from_iter(keys("Lost", &trial.lost));
    lines.extend(keys("Duplicated", &trial.duplicated).filter(|_| promise == Promise::ExactlyOnce));
    lines.extend(trial.story.iter().map(|line| format!("  {}", Text(line))));
    lines.extend(quoted(&trial.service_output));
    lines.extend(trial.cause.map(|cause| format!("Likely cause: {cause}")));
    lines.extend(trial.repeat.as_ref().map(|command| format!("Repeat: {command}")));
    lines
}

pub fn stall(stall: &Stall) -> String {
    let bound = if stall.at_least { "at least " } else { "" };
    let setting = stall.setting.map(|setting| format!(", set by {setting}")).unwrap_or_default();
    let length = Seconds(stall.milliseconds);
    format!("Longest stall: {bound}{length}, in {}{setting}.\n  {}", stall.trial, Text(&stall.explanation))
}

fn result(result: TrialResult) -> &'static str {
    match result {
        TrialResult::Held => "held",
        TrialResult::Broken => "BROKEN",
        TrialResult::Stuck => "STUCK",
        TrialResult::NotTried => "not tried",
    }
}

fn keys(label: &str, keys: &[String]) -> Option<String> {
    let shown = List(keys.iter().take(MAX_KEYS_SHOWN).map(|key| Excerpt(key)));
    match keys.len() {
        0 => None,
        1..=MAX_KEYS_SHOWN => Some(format!("{label}: {shown}")),
        count => Some(format!("{label}: {shown} and {} more", count - MAX_KEYS_SHOWN)),
    }
}

fn quoted(output: &[String]) -> impl Iterator<Item = String> {
    let heading = (!output.is_empty()).then(|| "The service's last output:".to_owned());
    heading.into_iter().chain(output.iter().map(|line| format!("  | {}", Text(&line.replace('\t', "    ")))))
}

fn conclusion(report: &CheckReport) -> String {
    let promise = report.promise;
    let not_tried = report.count(TrialResult::NotTried);
    let tried = Count((report.trials.len() - not_tried) as i64, "trial");
    let outcome = match (report.count(TrialResult::Broken), report.count(TrialResult::Stuck)) {
        (0, 0) => format!("The promise of {promise} held in {tried}."),
        (0, stuck) => format!("The service got stuck in {stuck} of {tried}."),
        (broken, 0) => format!("The promise of {promise} was broken in {broken} of {tried}."),
        (broken, stuck) => {
            format!("The promise of {promise} was broken in {broken} of {tried}, and the service got stuck in {stuck}.")
        }
    };
    if not_tried == 0 { outcome } else { format!("{outcome} Not tried: {not_tried}.") }
}
