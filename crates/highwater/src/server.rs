//! `highwater server`: one node.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use highwater_node::{Config, ConfigError, Note, Origin, Sources};

use crate::failure::CommandError;

const EXAMPLES: &str = "\
Settings also come from KAFKA_*, KAFKA_CFG_* and HIGHWATER_* variables, such as KAFKA_NUM_PARTITIONS=3.
--override takes precedence over the environment, and the environment over the file.

Examples:
  highwater server                              # broker and controller in one, on localhost:9092
  highwater server server.properties --override node.id=2
  highwater server server.properties --check";

/// Run one node: a broker, a controller or both
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// A server.properties file, as for Apache Kafka in KRaft mode
    file: Option<PathBuf>,
    /// Set a setting; may be repeated
    #[arg(long = "override", value_name = "NAME=VALUE")]
    overrides: Vec<String>,
    /// Validate the configuration and print the settings in force, without starting or writing anything
    #[arg(long)]
    check: bool,
    /// Exit when standard input ends. With this, the nodes of a local cluster cannot outlive their parent.
    #[arg(long, hide = true)]
    exit_with_stdin: bool,
    /// Fail or delay writes as this file says. With this, a local cluster breaks the disks of its nodes.
    #[arg(long, hide = true, value_name = "PATH")]
    disk_fault_file: Option<PathBuf>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl CommandError for Error {
    fn is_usage(&self) -> bool {
        matches!(self, Self::Config(ConfigError { origin: Some(Origin::Flag), .. }))
    }
}

pub fn run(
    Arguments { file, overrides, check, exit_with_stdin, disk_fault_file }: Arguments,
) -> Result<ExitCode, Error> {
    let config = Config::load(&Sources { file, environment: environment(), overrides })?;
    if check {
        print_notes(&config)?;
        return match io::stdout().write_all(config.effective().as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(ExitCode::SUCCESS),
        };
    }
    if exit_with_stdin {
        highwater_node::exit_with_standard_input()?;
    }
    Ok(highwater_node::run(config, disk_fault_file))
}

pub fn environment() -> BTreeMap<String, String> {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
}

pub fn print_notes(config: &Config) -> io::Result<()> {
    config.notes().iter().try_for_each(|note| {
        let level = if matches!(note, Note::Warning(_)) { "warning" } else { "note" };
        writeln!(io::stderr(), "{level}: {note}")
    })
}
