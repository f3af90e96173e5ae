//! `kafka-console-producer`, which is `highwater produce`.

use clap::Args;

use super::command_line::{is_true, lacks, translate};
use super::connection::{API_TIMEOUT, Connection, await_brokers, milliseconds};
use crate::failure::Failure;
use crate::options::name_and_value;
use crate::output::remark;
use crate::produce;

/// Write a record for each line of standard input
#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    connection: Connection,
    #[arg(long)]
    topic: String,
    /// parse.key or key.separator
    #[arg(long, visible_alias = "reader-property", value_name = "NAME=VALUE", value_parser = name_and_value)]
    property: Vec<(String, String)>,
    /// A client property
    #[arg(long, visible_alias = "command-property", value_name = "NAME=VALUE")]
    producer_property: Vec<String>,
    /// A file of client properties
    #[arg(long = "producer.config", value_name = "FILE", conflicts_with = "command_config")]
    producer_config: Option<String>,
    #[arg(long, value_name = "ACKS")]
    request_required_acks: Option<String>,
    #[arg(long, value_name = "CODEC", num_args = 0..=1, default_missing_value = "gzip")]
    compression_codec: Option<String>,
    #[arg(long, value_name = "BYTES")]
    batch_size: Option<String>,
    /// linger.ms
    #[arg(long, value_name = "MS")]
    timeout: Option<String>,
    #[arg(long, value_name = "MS")]
    max_block_ms: Option<String>,
    #[arg(long, value_name = "MS")]
    request_timeout_ms: Option<String>,
    #[arg(long, value_name = "N")]
    message_send_max_retries: Option<String>,
    /// With or without this, the command fails unless every record is acknowledged
    #[arg(long)]
    sync: bool,
}

impl Arguments {
    pub async fn run(mut self) -> Result<(), Failure> {
        self.connection.command_config = self.connection.command_config.or(self.producer_config.take());
        let mut words = self.connection.words(API_TIMEOUT).await?;
        words.extend(self.key_separator()?.map(|separator| format!("--key-separator={separator}")));
        words.extend(self.producer_property.iter().map(|property| format!("--property={property}")));
        let by_option = [
            ("acks", &self.request_required_acks),
            ("compression.type", &self.compression_codec),
            ("batch.size", &self.batch_size),
            ("linger.ms", &self.timeout),
            ("max.block.ms", &self.max_block_ms),
            ("request.timeout.ms", &self.request_timeout_ms),
            ("retries", &self.message_send_max_retries),
        ];
        for (name, value) in by_option {
            words.extend(value.iter().map(|value| format!("--property={name}={value}")));
        }
        words.extend(["--".to_owned(), self.topic]);
        let mut produce: produce::Arguments = translate(words)?;
        let limit = milliseconds(&produce.options, "max.block.ms")?.unwrap_or(API_TIMEOUT);
        produce.options.set_by_flag("max.block.ms", &limit.as_millis().to_string());
        await_brokers(&produce.options, 1, limit).await?;
        produce::run(produce).await.map(drop)
    }

    /// Returns what separates a line's key from its value, if the lines have keys.
    fn key_separator(&self) -> Result<Option<&str>, Failure> {
        let mut has_keys = false;
        let mut separator = "\t";
        for (name, value) in &self.property {
            match name.as_str() {
                "parse.key" => has_keys = is_true(value),
                "key.separator" => separator = value,
                "parse.headers" | "ignore.error" if !is_true(value) => {}
                "parse.headers" | "ignore.error" | "null.marker" => return Err(lacks(format!("--property {name}"))),
                _ => remark(format_args!("warning: --property {name} has no effect")),
            }
        }
        Ok(has_keys.then_some(separator))
    }
}
