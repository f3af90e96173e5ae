//! `highwater verdict`: judges the traffic of the user's own clients on the cluster of a running `highwater up`.

use std::process::ExitCode;

use highwater_lab::TrafficVerdict;
use highwater_lab::internal::send;
use highwater_metadata::display::Text;

use crate::failure::Failure;
use crate::fault::lab_address;
use crate::output::{remark, show};

const EXAMPLES: &str = "\
It finds records that were acknowledged and lost, duplicated or reordered by a retry, or refused and never sent again,
and offsets that were committed past records which were never fetched.

The exit code is 0 if it finds nothing, 1 if it finds something, and 2 if it cannot judge.

Examples:
  highwater fault lose-reply produce && python my_producer.py && highwater verdict
  highwater verdict --json | jq '.findings[].advice'";

const CANNOT_JUDGE_EXIT_CODE: u8 = 2;

/// Say whether your clients lost, repeated or skipped records on the cluster of a running `highwater up`
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Print the verdict as JSON
    #[arg(long)]
    json: bool,
    /// The lab's address, as `highwater up` prints it
    #[arg(long, value_name = "HOST:PORT", env = "HIGHWATER_LAB", default_value = "localhost:9080")]
    #[arg(value_parser = lab_address)]
    lab: String,
}

pub async fn run(Arguments { json, lab }: Arguments) -> Result<ExitCode, Failure> {
    let verdict = match ask(&lab).await {
        Ok(verdict) => verdict,
        Err(cause) => {
            remark(format_args!(
                "error: no lab answers at {}: {cause}; start `highwater up`, or give --lab",
                Text(&lab)
            ));
            return Ok(ExitCode::from(CANNOT_JUDGE_EXIT_CODE));
        }
    };
    show(json, &verdict, TrafficVerdict::to_string)?;
    Ok(exit_code(&verdict))
}

pub fn exit_code(verdict: &TrafficVerdict) -> ExitCode {
    if verdict.is_clean() {
        ExitCode::SUCCESS
    } else if verdict.findings.is_empty() {
        ExitCode::from(CANNOT_JUDGE_EXIT_CODE)
    } else {
        ExitCode::FAILURE
    }
}

async fn ask(lab: &str) -> Result<TrafficVerdict, String> {
    let (_, body) = send(lab, "GET", "/v1/verdict", "").await.map_err(|error| error.to_string())?;
    serde_json::from_slice(&body).map_err(|_| "something else is there".to_owned())
}
