//! `highwater fault`: injects or heals a fault in the cluster of a running `highwater up`.

use std::process::ExitCode;

use highwater_lab::internal::{check_fault, send};
use serde_json::{Value, json};

use crate::failure::Failure;
use crate::local::print_line;

const EXAMPLES: &str = "\
Faults:
  kill TARGET...                     kill -9
  stop TARGET...                     SIGTERM, so that it hands over first
  start TARGET...                    start it again, with its data and its ports
  pause TARGET..., resume TARGET...  freeze it with SIGSTOP, and let it go on
  isolate TARGET...                  cut it off from every other node, but not from clients
  cut A B [--one-way]                silence the link between A and B, or only from A to B
  slow A B [--delay 500ms] [--one-way]
  heal [TARGET...]                   restore every link, or those of the targets
  power-cut TARGET...                kill it, and drop what it has not fsynced
  wipe TARGET...                     kill it, and delete its data
  corrupt TARGET [TOPIC/N]           flip a byte in a segment

Targets:
  a node's id, leader:TOPIC/N, follower:TOPIC/N, controller (the active one), coordinator:GROUP,
  transaction-coordinator:ID (of a transactional id), brokers, controllers, all

Examples:
  highwater fault kill leader:orders/0
  highwater fault cut 2 controllers
  highwater fault start all";

/// Break or repair the cluster of a running `highwater up`
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The fault, and its targets
    #[arg(required = true, value_name = "FAULT")]
    words: Vec<String>,
    /// For cut and slow: only from the first target to the second
    #[arg(long)]
    one_way: bool,
    /// For slow: the delay in each direction [default: 500ms]
    #[arg(long, value_name = "DURATION")]
    delay: Option<String>,
    /// The lab's address, as `highwater up` prints it
    #[arg(long, value_name = "HOST:PORT", env = "HIGHWATER_LAB", default_value = "localhost:9080")]
    #[arg(value_parser = lab_address)]
    lab: String,
}

fn lab_address(text: &str) -> Result<String, &'static str> {
    let address = text.trim_start_matches("http://").trim_end_matches('/');
    let is_valid = address.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
    is_valid.then(|| address.to_owned()).ok_or("expected HOST:PORT, such as localhost:9080")
}

pub async fn run(Arguments { mut words, one_way, delay, lab }: Arguments) -> Result<ExitCode, Failure> {
    words.extend(one_way.then(|| "--one-way".to_owned()));
    words.extend(delay.map(|delay| format!("--delay={delay}")));
    let fault = words.join(" ");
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
