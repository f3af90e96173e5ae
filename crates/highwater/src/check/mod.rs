//! `highwater check`: tests whether the user's own service loses or repeats records.

mod feed_file;
mod junit;
mod text;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::builder::{NonEmptyStringValueParser, PossibleValue, PossibleValuesParser, TypedValueParser};
use highwater_lab::internal::{
    Check, CheckError, CheckReport, Feed, OutputKey, Promise, Recording, Tone, Trial, TrialResult, parse_duration,
};
use serde_json::json;

use crate::local::Signals;
use crate::output::{Progress, json_line, print};
use crate::record_options::RecordOptions;

const EXAMPLES: &str = "\
COMMAND finds the cluster in $BOOTSTRAP_SERVERS, and must write one record to the output for each record of the input,
with the same key. It is started again whenever it ends.

The exit code is 0 if the promise held, 1 if it did not, and 2 if the test could not be run.

Examples:
  highwater check --input orders --output shipments --promise at-least-once -- python service.py
  highwater check --input orders --output shipments --promise exactly-once --only kill-after-write -- ./service
  highwater check --input orders --output shipments --promise at-least-once \\
      --feed orders.jsonl --output-key json:order_id --junit check.xml -- java -jar service.jar";
const NOT_RUN_EXIT_CODE: u8 = 2;
const INTERRUPTED: &str = "the check was interrupted";
const DEFAULT_PARTITIONS: i32 = 3;
const DEFAULT_TIMEOUT: &str = "60s";

/// Test whether your service loses or repeats records when brokers, replies and its own process fail
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The topic that the service reads
    #[arg(long, value_name = "TOPIC")]
    input: String,
    /// The topic that it writes
    #[arg(long, value_name = "TOPIC")]
    output: String,
    /// How often each key must come out
    #[arg(long, value_parser = promise_parser())]
    promise: Promise,
    /// Where an output record has its input's key: key, value, header:NAME or json:FIELD
    #[arg(long, value_name = "PLACE", default_value = "key")]
    output_key: OutputKey,
    /// Feed these records, one to a line: values, or what `consume --json` prints [default: made-up ones]
    #[arg(long, value_name = "FILE")]
    feed: Option<PathBuf>,
    /// Take what comes before this in each line of --feed as the key
    #[arg(long, value_name = "TEXT", requires = "feed", value_parser = NonEmptyStringValueParser::new())]
    key_separator: Option<String>,
    /// The partitions of each topic
    #[arg(long, value_name = "N", default_value_t = DEFAULT_PARTITIONS)]
    #[arg(value_parser = clap::value_parser!(i32).range(1..=64))]
    partitions: i32,
    /// Play only these trials, after the baseline [default: all]
    #[arg(long, value_name = "TRIAL", value_delimiter = ',', value_parser = trial_parser())]
    only: Vec<Trial>,
    /// For how long the service may take to start, or make no progress
    #[arg(long, value_name = "DURATION", default_value = DEFAULT_TIMEOUT, value_parser = parse_duration)]
    timeout: Duration,
    /// For how long to measure a stall, before its cause is taken away
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = parse_duration)]
    max_stall: Duration,
    /// Print the report as one line of JSON
    #[arg(long)]
    json: bool,
    /// Also write the report to this file, as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Keep what the service prints in this file
    #[arg(long, value_name = "FILE")]
    service_log: Option<PathBuf>,
    #[command(flatten)]
    record: RecordOptions,
    /// The service
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

/// Why the test could not be run.
struct NotRun {
    reason: String,
    service_output: Vec<String>,
}

pub async fn run(arguments: Arguments) -> io::Result<ExitCode> {
    match arguments.check_and_report().await {
        Ok(report) if has_failed(&report) => Ok(ExitCode::FAILURE),
        Ok(_) => Ok(ExitCode::SUCCESS),
        Err(not_run) => {
            // The exit code tells, even if nobody reads the output.
            if arguments.json {
                let _ = print(&json_line(&json!({"error": not_run.reason, "service_output": not_run.service_output})));
            }
            let _ = write!(io::stderr(), "{}", text::not_run(&not_run));
            Ok(ExitCode::from(NOT_RUN_EXIT_CODE))
        }
    }
}

impl Arguments {
    async fn check_and_report(&self) -> Result<CheckReport, NotRun> {
        // The file is created first, so that a bad path fails at once and no earlier report stays behind.
        let unwritable = |path: &PathBuf, error| format!("cannot write {}: {error}", path.display());
        let junit = self.junit.as_ref().map(|path| File::create(path).map_err(|error| unwritable(path, error)));
        let junit = junit.transpose()?;
        let recording = self.record.start().map_err(|error| error.to_string())?;
        let outcome = self.check(&recording).await;
        let (summary, tone) = summary(&outcome);
        let title = format!("Check of {} to {}, {}", self.input, self.output, self.promise);
        let recorded = recording.finish(&title, &summary, tone);
        if let (Some(mut file), Some(path)) = (junit, &self.junit) {
            file.write_all(junit::document(&outcome).as_bytes()).map_err(|error| unwritable(path, error))?;
        }
        let report = outcome?;
        let shown = if self.json { json_report(&report) } else { text::report(&report) };
        print(&shown).map_err(|error| error.to_string())?;
        recorded.map_err(|error| error.to_string())?;
        Ok(report)
    }

    async fn check(&self, recording: &Recording) -> Result<CheckReport, NotRun> {
        let mut signals = Signals::new().map_err(|error| error.to_string())?;
        let feed =
            self.feed.as_ref().map(|path| feed_file::read(path, self.key_separator.as_deref(), &self.output_key));
        let check = Check {
            program: std::env::current_exe().map_err(|error| format!("cannot find this program: {error}"))?,
            command: self.command.clone(),
            input: self.input.clone(),
            output: self.output.clone(),
            promise: self.promise,
            partitions: self.partitions,
            output_key: self.output_key.clone(),
            feed: feed.transpose()?.map(Feed::new).unwrap_or_default(),
            trials: if self.only.is_empty() { Trial::ALL.to_vec() } else { self.only.clone() },
            timeout: self.timeout,
            max_stall: self.max_stall,
            service_log: self.service_log.clone(),
            recording: recording.clone(),
        };
        let total = check.planned().len() as u64;
        let mut progress = Progress::new(total);
        let mut begun = 0;
        let mut show_progress = |trial: Trial| {
            progress.report(begun, format!("[{}/{total}] {}: {}", begun + 1, trial.name(), trial.description()));
            begun += 1;
        };
        let mut report = tokio::select! {
            report = check.run(&mut show_progress) => report?,
            () = signals.next() => return Err(INTERRUPTED.to_owned().into()),
        };
        for trial in report.trials.iter_mut().filter(|trial| trial.result.is_failure()) {
            trial.repeat = Some(self.repeat_command(trial.name));
        }
        match &report.trials[1..] {
            faults @ [_, ..] if faults.iter().all(|it| it.result == TrialResult::NotTried) && !has_failed(&report) => {
                let reasons = faults.iter().map(|it| format!("{} was not tried: {}", it.name, text::detail(it)));
                Err(reasons.collect::<Vec<_>>().join("; ").into())
            }
            _ => Ok(report),
        }
    }

    fn repeat_command(&self, trial: &str) -> String {
        let mut words = vec![std::env::args_os().next().unwrap_or_else(|| "highwater".into()), "check".into()];
        let timeout = Some(self.timeout).filter(|timeout| Ok(*timeout) != parse_duration(DEFAULT_TIMEOUT));
        let options = [
            ("--input", Some(self.input.clone().into())),
            ("--output", Some(self.output.clone().into())),
            ("--promise", Some(self.promise.to_string().into())),
            ("--output-key", (self.output_key != OutputKey::Key).then(|| self.output_key.to_string().into())),
            ("--feed", self.feed.clone().map(OsString::from)),
            ("--key-separator", self.key_separator.clone().map(OsString::from)),
            ("--partitions", (self.partitions != DEFAULT_PARTITIONS).then(|| self.partitions.to_string().into())),
            ("--timeout", timeout.map(|timeout| format!("{}ms", timeout.as_millis()).into())),
            ("--only", Some(trial.into())),
        ];
        for (name, value) in options {
            match value {
                Some(value) if value.as_bytes().starts_with(b"-") => {
                    words.push([OsStr::new(name), &value].join(OsStr::new("=")));
                }
                Some(value) => words.extend([name.into(), value]),
                None => {}
            }
        }
        words.push("--".into());
        words.iter().chain(&self.command).map(|word| shell_word(word)).collect::<Vec<_>>().join(" ")
    }
}

fn has_failed(report: &CheckReport) -> bool {
    report.trials.iter().any(|trial| trial.result.is_failure())
}

/// Says how a check ended, for its recording. The reasons are left out, because they may name keys.
fn summary(outcome: &Result<CheckReport, NotRun>) -> (String, Tone) {
    match outcome {
        Ok(report) if has_failed(report) => {
            let failed = report.trials.iter().filter(|trial| trial.result.is_failure());
            (format!("failed in {}", failed.map(|trial| trial.name).collect::<Vec<_>>().join(", ")), Tone::Bad)
        }
        Ok(_) => ("the promise held".to_owned(), Tone::Good),
        Err(not_run) if not_run.reason == INTERRUPTED => ("interrupted".to_owned(), Tone::Warning),
        Err(_) => ("could not be run".to_owned(), Tone::Bad),
    }
}

fn json_report(report: &CheckReport) -> String {
    #[derive(serde::Serialize)]
    struct WithResult<'a> {
        held: bool,
        #[serde(flatten)]
        report: &'a CheckReport,
    }
    json_line(&WithResult { held: !has_failed(report), report })
}

/// Quotes a word for a shell. The result is one line, and has no control characters.
fn shell_word(word: &OsStr) -> String {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "_-./:=,@%+".contains(letter);
    match word.to_str().filter(|text| !text.contains(char::is_control)) {
        Some(text) if !text.is_empty() && text.chars().all(is_plain) => text.to_owned(),
        Some(text) => format!("'{}'", text.replace('\'', r"'\''")),
        None => format!("$'{}'", word.as_bytes().escape_ascii()),
    }
}

fn promise_parser() -> impl TypedValueParser<Value = Promise> {
    PossibleValuesParser::new(["at-least-once", "exactly-once"])
        .map(|name| if name == "exactly-once" { Promise::ExactlyOnce } else { Promise::AtLeastOnce })
}

fn trial_parser() -> impl TypedValueParser<Value = Trial> {
    PossibleValuesParser::new(Trial::ALL.map(|trial| PossibleValue::new(trial.name()).help(trial.description())))
        .map(|name| Trial::ALL.into_iter().find(|trial| trial.name() == name).expect("the name is a possible value"))
}

impl From<String> for NotRun {
    fn from(reason: String) -> Self {
        Self { reason, service_output: Vec::new() }
    }
}

impl From<CheckError> for NotRun {
    fn from(error: CheckError) -> Self {
        match error {
            CheckError::Service { reason, output } => Self { reason, service_output: output },
            CheckError::Lab(error) => error.to_string().into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_shell_reads_a_quoted_word_back_as_it_was() {
        for word in
            [&b"a/b.py"[..], b"", b"it's $HOME; `id` *", b"two\nlines \x1b[2J 'q' \\", b"\xff", "größe".as_bytes()]
        {
            let quoted = shell_word(OsStr::from_bytes(word));
            assert!(!quoted.contains(char::is_control), "{quoted:?}");
            let echoed = Command::new("bash").arg("-c").arg(format!("printf %s {quoted}")).output().unwrap();
            assert_eq!(echoed.stdout, word, "{quoted}");
        }
    }
}
