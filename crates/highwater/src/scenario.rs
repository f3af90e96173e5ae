//! `highwater scenario`: the lessons, and scenario files.

use std::fs::File;
use std::io;
use std::process::ExitCode;

use highwater_lab::internal::{
    BoundPort, LESSONS, LineError, Recording, Run, Scenario, Server, Tone, glossary, theory,
};

use crate::failure::CommandError;
use crate::lines::read_text;
use crate::local::{Signals, print_line};
use crate::narrator::{Narrator, print_term};
use crate::record_options::RecordOptions;

const EXAMPLES: &str = "\
Examples:
  highwater scenario list
  highwater scenario run partitions-and-order --step
  highwater scenario run leader-failover --record failover.html
  highwater scenario show acks > mine.scenario; highwater scenario run mine.scenario";
const MAX_FILE_BYTES: usize = 1 << 20;

/// Run a lesson, or a scenario file, on a cluster of its own
#[derive(clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Command {
    /// List the lessons, in the order in which to learn them
    List,
    /// Print a lesson's file
    Show { name: String },
    /// Print the part of the manual that has a lesson's theory
    Theory { name: String },
    /// Explain the terms that the lessons and the page use
    Glossary,
    /// Run a lesson or a file. The exit code is 1 if an expectation is not met
    Run {
        #[arg(value_name = "NAME|FILE")]
        source: String,
        /// Wait for Enter after each part, and serve the live page meanwhile
        #[arg(long)]
        step: bool,
        #[command(flatten)]
        record: RecordOptions,
    },
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no lesson {0:?}; `highwater scenario list` names them")]
    NoLesson(String),
    #[error("{0:?} is not a lesson, and cannot be read as a file: {1}; `highwater scenario list` names the lessons")]
    Unreadable(String, io::Error),
    #[error("{0}, {1}")]
    Line(String, LineError),
    #[error(transparent)]
    Lab(#[from] highwater_lab::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl CommandError for Error {
    fn is_usage(&self) -> bool {
        match self {
            Self::NoLesson(_) => true,
            Self::Unreadable(_, error) => error.kind() == io::ErrorKind::NotFound,
            Self::Line(..) | Self::Lab(_) | Self::Io(_) => false,
        }
    }
}

pub async fn run(command: Command) -> Result<ExitCode, Error> {
    match command {
        Command::List => {
            let width = LESSONS.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
            for (name, text) in LESSONS {
                let lesson = Scenario::parse(text).map_err(|error| Error::Line((*name).to_owned(), error))?;
                print_line(&format!("{name:<width$}  {}", lesson.title));
            }
        }
        Command::Show { name } => print_line(lesson(&name).ok_or(Error::NoLesson(name))?.trim_end()),
        Command::Theory { name } => {
            let link = Scenario::lesson(&name).and_then(|lesson| lesson.theory);
            print_line(link.as_deref().and_then(theory).ok_or(Error::NoLesson(name))?);
        }
        Command::Glossary => glossary::terms().for_each(print_term),
        Command::Run { source, step, record } => {
            let scenario = load(&source)?;
            let mut signals = Signals::new()?;
            let recording = record.start()?;
            let played = tokio::select! {
                played = play(&source, &scenario, step, &recording) => Some(played),
                () = signals.next() => None,
            };
            let (outcome, tone) = match &played {
                Some(Ok(())) => ("every expectation was met".to_owned(), Tone::Good),
                Some(Err(Error::Line(_, error))) => (format!("failed at line {}", error.line), Tone::Bad),
                Some(Err(_)) => ("failed".to_owned(), Tone::Bad),
                None => ("interrupted".to_owned(), Tone::Warning),
            };
            recording.finish(title(&source, &scenario), &outcome, tone)?;
            return played.map_or(Ok(ExitCode::FAILURE), |played| played.map(|()| ExitCode::SUCCESS));
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn lesson(name: &str) -> Option<&'static str> {
    LESSONS.iter().find(|(known, _)| *known == name).map(|&(_, text)| text)
}

fn load(source: &str) -> Result<Scenario, Error> {
    if let Some(lesson) = Scenario::lesson(source) {
        return Ok(lesson);
    }
    let text = File::open(source).and_then(|file| read_text(file, MAX_FILE_BYTES));
    let text = text.map_err(|error| Error::Unreadable(source.to_owned(), error))?;
    Scenario::parse(&text).map_err(|error| Error::Line(source.to_owned(), error))
}

fn title<'a>(source: &'a str, scenario: &'a Scenario) -> &'a str {
    if scenario.title.is_empty() { source } else { &scenario.title }
}

async fn play(source: &str, scenario: &Scenario, is_stepped: bool, recording: &Recording) -> Result<(), Error> {
    print_line(title(source, scenario));
    let cluster = scenario.builder().program(std::env::current_exe()?).start().await?;
    let server = Server::start(cluster, BoundPort::open(0)?)?;
    if is_stepped {
        print_line(&format!(
            "Watch it at http://{}, or connect to {}",
            server.address(),
            server.cluster().bootstrap_servers()
        ));
    }
    recording.watch(server.cluster()).await;
    let mut run = Run::new(server.cluster());
    let mut narrator = Narrator::new(is_stepped);
    for (number, chapter) in (1..).zip(&scenario.chapters) {
        chapter.record(recording, number, scenario.chapters.len());
        narrator.begin(chapter).await?;
        for step in &chapter.steps {
            print_line(&format!("    {}", step.text));
            let result = run.step(step).await;
            step.record(recording, result.is_err()).await;
            let result = result.map_err(|error| Error::Line(source.to_owned(), error))?;
            result.lines().for_each(|line| print_line(format!("      | {line}").trim_end()));
        }
        narrator.end(chapter).await?;
    }
    print_line("");
    print_further_reading(source, scenario);
    print_line("Every expectation was met.");
    Ok(())
}

fn print_further_reading(source: &str, scenario: &Scenario) {
    match (&scenario.theory, lesson(source)) {
        (Some(link), Some(_)) => {
            print_line(&format!("The theory:  highwater scenario theory {source}  (docs/{link})"));
            print_line("Every term:  highwater scenario glossary");
        }
        (Some(link), None) => print_line(&format!("The theory:  {link}")),
        (None, _) => {}
    }
    if let Some(next) = scenario.next_lesson {
        print_line(&format!("Next lesson: highwater scenario run {next}"));
    }
}
