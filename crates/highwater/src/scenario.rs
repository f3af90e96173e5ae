//! `highwater scenario`: the lessons, and scenario files.

use std::fs::File;
use std::io;
use std::process::ExitCode;

use highwater_lab::internal::{BoundPort, LESSONS, LineError, Run, Scenario, Server};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::failure::CommandError;
use crate::lines::read_text;
use crate::local::{Signals, print_line};

const EXAMPLES: &str = "\
Examples:
  highwater scenario list
  highwater scenario run leader-failover --step
  highwater scenario show acks > mine.scenario; highwater scenario run mine.scenario";
const MAX_FILE_BYTES: usize = 1 << 20;
const WIDTH: usize = 100;

/// Run a lesson, or a scenario file, on a cluster of its own
#[derive(clap::Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Command {
    /// List the lessons
    List,
    /// Print a lesson's file
    Show { name: String },
    /// Run a lesson or a file. The exit code is 1 if an expectation is not met
    Run {
        #[arg(value_name = "NAME|FILE")]
        source: String,
        /// Wait for Enter after each part, and serve the live page meanwhile
        #[arg(long)]
        step: bool,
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
            for (name, _) in LESSONS {
                print_line(&format!("{name:<width$}  {}", load(name)?.title));
            }
        }
        Command::Show { name } => print_line(lesson(&name).ok_or(Error::NoLesson(name))?.trim_end()),
        Command::Run { source, step } => {
            let scenario = load(&source)?;
            let mut signals = Signals::new()?;
            tokio::select! {
                played = play(&source, &scenario, step) => played?,
                () = signals.next() => return Ok(ExitCode::FAILURE),
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn lesson(name: &str) -> Option<&'static str> {
    LESSONS.iter().find(|(known, _)| *known == name).map(|&(_, text)| text)
}

fn load(source: &str) -> Result<Scenario, Error> {
    let read = || read_text(File::open(source)?, MAX_FILE_BYTES);
    let text = lesson(source).map(str::to_owned).map_or_else(read, Ok);
    let text = text.map_err(|error| Error::Unreadable(source.to_owned(), error))?;
    Scenario::parse(&text).map_err(|error| Error::Line(source.to_owned(), error))
}

async fn play(source: &str, scenario: &Scenario, is_stepped: bool) -> Result<(), Error> {
    print_line(if scenario.title.is_empty() { source } else { &scenario.title });
    let cluster = scenario.builder().program(std::env::current_exe()?).start().await?;
    let server = Server::start(cluster, BoundPort::open(0)?)?;
    if is_stepped {
        print_line(&format!(
            "Watch it at http://{}, or connect to {}",
            server.address(),
            server.cluster().bootstrap_servers()
        ));
    }
    let mut run = Run::new(server.cluster());
    let mut input = BufReader::new(tokio::io::stdin());
    for chapter in &scenario.chapters {
        print_line(&wrapped(&chapter.narration));
        for step in &chapter.steps {
            print_line(&format!("    {}", step.text));
            let result = run.step(step).await.map_err(|error| Error::Line(source.to_owned(), error))?;
            result.lines().for_each(|line| print_line(format!("      | {line}").trim_end()));
        }
        if is_stepped {
            print_line("\nPress Enter to go on.");
            input.read_until(b'\n', &mut Vec::new()).await?;
        }
    }
    print_line("\nEvery expectation was met.");
    Ok(())
}

/// Returns a paragraph, after an empty line.
fn wrapped(text: &str) -> String {
    let mut wrapped = String::new();
    let mut column = WIDTH;
    for word in text.split_whitespace() {
        let length = word.chars().count() + 1;
        wrapped.push(if column + length > WIDTH { '\n' } else { ' ' });
        column = if column + length > WIDTH { length } else { column + length };
        wrapped.push_str(word);
    }
    wrapped
}
