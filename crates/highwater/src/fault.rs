//! `highwater fault`: injects or heals a fault in the cluster of a running `highwater up`.

use std::process::ExitCode;

use clap::{Arg, ArgAction, ArgMatches};
use highwater_lab::internal::{check_fault, send};
use serde_json::{Value, json};

use crate::failure::Failure;
use crate::local::print_line;

const EXAMPLES: &str = "\
Faults:
  kill TARGET...                     kill -9
  stop TARGET...                     SIGTERM, so that it hands over first
  start TARGET...                    start it again, with its data and its ports
  restart TARGET...                  stop it, and start it again
  pause TARGET..., resume TARGET...  freeze it with SIGSTOP, and let it go on
  isolate TARGET...                  cut it off from every other node, but not from clients
  cut A B [--one-way]                silence the link between A and B, or only from A to B
  slow A B [--delay 500ms] [--one-way]
  power-cut TARGET...                kill it, and drop what it has not fsynced
  wipe TARGET...                     kill it, and delete its data
  corrupt TARGET [TOPIC/N]           flip a byte in a segment
  disk-full TARGET...                fail each write that needs space
  disk-slow TARGET... [--delay 500ms]
  disk-hang TARGET...                block each write and fsync
  disk-error TARGET...               fail each write and fsync
  throttle client:ID [--rate 10KB]   give it a quota of so many bytes per second, to produce and to fetch
  lose-reply API                     the broker applies the next such request, and the connection closes unanswered
  fail API ERROR                     answer it with that error, and apply nothing
  delay API [--delay 2s]             hold its answer
  late API [--delay 2s]              close the connection, and deliver the request afterwards
  on API [--before | --after] FAULT  fire any fault at the moment of that request
  add broker, add controller         start another node, and wait until it serves or votes
  remove TARGET                      drain it or end its vote, stop it, and delete its data
  drain TARGET [--undo], rebalance   move replicas, and wait until that is done
  list                               show the faults that are in force
  heal [TARGET...]                   end them all, or those of the targets

Targets:
  a node's id, leader:TOPIC/N, follower:TOPIC/N, controller (the active one), coordinator:GROUP,
  transaction-coordinator:ID (of a transactional id), rack:NAME (its brokers), brokers, controllers, all;
  for cut, slow, isolate, throttle and heal also client:ID, by its client.id

Examples:
  highwater fault kill leader:orders/0
  highwater fault cut 2 controllers
  highwater fault lose-reply produce --topic orders
  highwater fault fail offset-commit NOT_COORDINATOR --count 3
  highwater fault on produce --after kill leader:orders/0
  highwater fault start all";

const WORDS: &str = "words";
/// Each option of a fault, the name of its value if it has one, and its help.
const OPTIONS: [(&str, &str, &str); 10] = [
    ("one-way", "", "For cut and slow: only from the first target to the second"),
    (
        "delay",
        "DURATION",
        "For slow, in each direction, and disk-slow [default: 500ms]. For delay and late [default: 2s]",
    ),
    ("rate", "BYTES", "For throttle: the bytes per second on each broker [default: 10KB]"),
    ("count", "N|all", "How many requests to hit [default: 1]"),
    ("skip", "N", "How many requests to let pass first"),
    ("topic", "TOPIC", "Hit only requests that name this topic"),
    ("client", "ID", "Hit only requests with this client.id"),
    ("undo", "", "For drain: let the broker have replicas again"),
    ("before", "", "For on: before the broker sees the request [default]"),
    ("after", "", "For on: after the broker has applied the request, and before the client has the answer"),
];

/// Break or repair the cluster of a running `highwater up`
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[command(flatten)]
    words: Words,
    /// The lab's address, as `highwater up` prints it
    #[arg(long, value_name = "HOST:PORT", env = "HIGHWATER_LAB", default_value = "localhost:9080")]
    #[arg(value_parser = lab_address)]
    lab: String,
}

/// The fault and its options in the order in which they were given, since that tells those of `on` from those of the
/// fault that it fires.
struct Words(Vec<String>);

impl clap::Args for Words {
    fn augment_args(command: clap::Command) -> clap::Command {
        let words = Arg::new(WORDS).required(true).value_name("FAULT").help("The fault, and its targets");
        let options = OPTIONS.map(|(name, value, help)| {
            let option = Arg::new(name).long(name).help(help).action(ArgAction::Append);
            if value.is_empty() { option.num_args(0).default_missing_value("") } else { option.value_name(value) }
        });
        command.arg(words.action(ArgAction::Append)).args(options)
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Words {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |name| {
            let values = matches.get_many::<String>(name).into_iter().flatten();
            matches.indices_of(name).into_iter().flatten().zip(values)
        };
        let mut words: Vec<_> = given(WORDS).map(|(index, word)| (index, word.clone())).collect();
        // The verb comes first, even if an option stands before it.
        words.iter_mut().take(1).for_each(|(index, _)| *index = 0);
        for (name, value_name, _) in OPTIONS {
            let separator = if value_name.is_empty() { "" } else { "=" };
            words.extend(given(name).map(|(index, value)| (index, format!("--{name}{separator}{value}"))));
        }
        words.sort();
        Ok(Self(words.into_iter().map(|(_, word)| word).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|words| *self = words)
    }
}

pub fn lab_address(text: &str) -> Result<String, &'static str> {
    let address = text.trim_start_matches("http://").trim_end_matches('/');
    let is_valid = address.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
    is_valid.then(|| address.to_owned()).ok_or("expected HOST:PORT, such as localhost:9080")
}

pub async fn run(Arguments { words, lab }: Arguments) -> Result<ExitCode, Failure> {
    let fault = words.0.join(" ");
    check_fault(&fault).map_err(Failure::Usage)?;
    let no_lab = |cause: &str| {
        Failure::Refused(format!("no lab answers at {lab}: {cause}; start `highwater up`, or give --lab"))
    };
    let request = json!({ "fault": fault }).to_string();
    let (_, body) = send(&lab, "POST", "/v1/faults", &request).await.map_err(|error| no_lab(&error.to_string()))?;
    let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
    match (reply["message"].as_str(), reply["error"].as_str()) {
        (_, Some(error)) => Err(Failure::Refused(error.to_owned())),
        (Some(message), None) => {
            print_line(message);
            Ok(ExitCode::SUCCESS)
        }
        (None, None) => Err(no_lab("something else is there")),
    }
}
