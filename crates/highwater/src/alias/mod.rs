//! `highwater alias TOOL`: stands in for those of Kafka's tools that health checks and init jobs call.
//!
//! Each file takes one tool's options, hands the work to a `highwater` command or the client, and prints Kafka's fields.
//! The image links the tools' names to this through `deploy/bin/kafka-alias`.

mod acls;
mod cluster;
mod command_line;
mod configs;
mod connection;
mod consumer;
mod features;
mod groups;
mod producer;
mod quorum;
mod reassign;
mod topics;
mod user_configs;
mod zookeeper;

use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, CommandFactory, Parser};

use crate::failure::{CommandError, Failure};

const RETRY_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
#[command(disable_help_flag = true)]
pub struct Arguments {
    /// The tool's name, and its arguments
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<String>,
}

#[derive(Parser)]
#[command(multicall = true, version, propagate_version = true, infer_long_args = true)]
#[expect(clippy::enum_variant_names, reason = "the variants are the names of the tools")]
enum Tool {
    KafkaAcls(acls::Arguments),
    KafkaBrokerApiVersions(cluster::ApiVersions),
    KafkaCluster(cluster::Cluster),
    KafkaConfigs(configs::Arguments),
    KafkaConsoleConsumer(consumer::Arguments),
    KafkaConsoleProducer(producer::Arguments),
    KafkaConsumerGroups(groups::Arguments),
    KafkaFeatures(features::Arguments),
    KafkaMetadataQuorum(quorum::Quorum),
    KafkaReady(cluster::Ready),
    KafkaReassignPartitions(reassign::Arguments),
    KafkaStorage(quorum::Storage),
    KafkaTopics(topics::Arguments),
    #[command(hide = true)]
    KafkaUserConfigs(user_configs::Arguments),
}

#[derive(Debug, thiserror::Error)]
#[error("{tool}: {failure}")]
pub struct ToolError {
    tool: String,
    failure: Failure,
}

impl CommandError for ToolError {
    /// Kafka's tools end with 1 after a mistake in the arguments too.
    fn is_usage(&self) -> bool {
        false
    }
}

pub async fn run(Arguments { words }: Arguments) -> Result<ExitCode, ToolError> {
    let tool = words[0].clone();
    run_tool(words).await.map(|()| ExitCode::SUCCESS).map_err(|failure| ToolError { tool, failure })
}

async fn run_tool(words: Vec<String>) -> Result<(), Failure> {
    let words = user_configs::redirect(words);
    let tool = match Tool::try_parse_from(command_line::normalize(&Tool::command(), words)) {
        Ok(tool) => tool,
        Err(help) if !help.use_stderr() => return help.print().map_err(|error| Failure::Io("write the output", error)),
        Err(error) => return Err(command_line::refusal(&error)),
    };
    match tool {
        Tool::KafkaAcls(arguments) => arguments.run().await,
        Tool::KafkaBrokerApiVersions(arguments) => arguments.run().await,
        Tool::KafkaCluster(arguments) => arguments.run().await,
        Tool::KafkaConfigs(arguments) => arguments.run().await,
        Tool::KafkaConsoleConsumer(arguments) => arguments.run().await,
        Tool::KafkaConsoleProducer(arguments) => arguments.run().await,
        Tool::KafkaConsumerGroups(arguments) => arguments.run().await,
        Tool::KafkaFeatures(arguments) => arguments.run().await,
        Tool::KafkaMetadataQuorum(arguments) => arguments.run().await,
        Tool::KafkaReady(arguments) => arguments.run().await,
        Tool::KafkaReassignPartitions(arguments) => arguments.run().await,
        Tool::KafkaStorage(arguments) => arguments.run(),
        Tool::KafkaTopics(arguments) => arguments.run().await,
        Tool::KafkaUserConfigs(arguments) => arguments.run().await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_options_of_each_tool_are_consistent() {
        Tool::command().debug_assert();
    }
}
