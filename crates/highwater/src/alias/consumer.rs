//! `kafka-console-consumer`. Unlike `highwater consume`, it waits for its broker and its topic, and has Kafka's format.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use clap::Args;
use highwater_client::admin::Resource;
use highwater_client::consumer::ConsumeError;
use highwater_client::{Consumer, ConsumerRecord, TopicPartition};
use tokio::io::AsyncWriteExt;

use super::command_line::{is_true, lacks, translate};
use super::connection::{API_TIMEOUT, Connection};
use crate::failure::Failure;
use crate::options::{Options, name_and_value, topic_name};
use crate::output::remark;
use crate::signals::interruption;

const POLL_TIMEOUT: Duration = Duration::from_millis(100);

/// Print a topic's records
#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    connection: Connection,
    #[arg(long, value_parser = topic_name, required_unless_present = "include")]
    topic: Option<String>,
    /// Every topic that matches
    #[arg(long, alias = "whitelist", value_name = "REGEX", conflicts_with_all = ["topic", "partition"])]
    include: Option<String>,
    #[arg(long, value_name = "N", conflicts_with = "group")]
    partition: Option<u16>,
    /// A number, earliest or latest
    #[arg(long, requires = "partition", conflicts_with = "from_beginning")]
    offset: Option<String>,
    #[arg(long)]
    from_beginning: bool,
    #[arg(long, value_name = "ID")]
    group: Option<String>,
    #[arg(long, value_name = "N")]
    max_messages: Option<i64>,
    /// Stop once no record has come for this long
    #[arg(long, value_name = "MS")]
    timeout_ms: Option<i64>,
    #[arg(long, value_name = "LEVEL")]
    isolation_level: Option<String>,
    /// print.key, print.value, print.timestamp, print.partition, print.offset, print.headers, key.separator,
    /// line.separator, headers.separator or null.literal
    #[arg(long, visible_alias = "formatter-property", value_name = "NAME=VALUE", value_parser = name_and_value)]
    property: Vec<(String, String)>,
    /// A client property
    #[arg(long, visible_alias = "command-property", value_name = "NAME=VALUE")]
    consumer_property: Vec<String>,
    /// A file of client properties
    #[arg(long = "consumer.config", value_name = "FILE", conflicts_with = "command_config")]
    consumer_config: Option<String>,
    /// Only Kafka's default formatter
    #[arg(long, value_name = "CLASS")]
    formatter: Option<String>,
    /// Only a deserializer of strings or bytes
    #[arg(long, value_name = "CLASS")]
    key_deserializer: Option<String>,
    /// Only a deserializer of strings or bytes
    #[arg(long, value_name = "CLASS")]
    value_deserializer: Option<String>,
    /// No record can fail to be printed, so this changes nothing
    #[arg(long)]
    skip_message_on_error: bool,
}

/// Which fields of a record are printed, and how.
struct Format {
    timestamp: bool,
    partition: bool,
    offset: bool,
    headers: bool,
    key: bool,
    value: bool,
    separator: String,
    line_separator: String,
    headers_separator: String,
    null: String,
    /// `CreateTime` or `LogAppendTime` for each topic, if timestamps are printed.
    timestamp_types: HashMap<String, String>,
}

#[derive(Default)]
struct Progress {
    printed: usize,
    unprinted: Vec<ConsumerRecord>,
}

impl Arguments {
    pub async fn run(mut self) -> Result<(), Failure> {
        self.connection.command_config = self.connection.command_config.or(self.consumer_config.take());
        let format = self.format()?;
        let mut words = self.connection.words(API_TIMEOUT).await?;
        words.extend(self.consumer_property.iter().map(|property| format!("--property={property}")));
        words.extend(self.isolation_level.iter().map(|level| format!("--property=isolation.level={level}")));
        words.extend(self.group.iter().map(|group| format!("--property=group.id={group}")));
        let mut options: Options = translate(words)?;
        let mut consumer = self.consumer(&mut options)?;
        let mut progress = Progress::default();
        let outcome = tokio::select! {
            outcome = self.print(&options, &mut consumer, format, &mut progress) => outcome,
            interrupted = interruption() => interrupted.map_err(|error| Failure::Io("listen for signals", error)),
        };
        // Closing commits the positions, which must not be past a record that nobody saw.
        for record in progress.unprinted.iter().rev() {
            let _ = consumer.seek(&record.partition, record.offset);
        }
        let closed = tokio::select! {
            closed = consumer.close() => closed.map_err(Failure::from),
            _ = interruption() => Ok(()),
        };
        remark(format_args!("Processed a total of {} messages", progress.printed));
        outcome.and(closed)
    }

    fn consumer(&self, options: &mut Options) -> Result<Consumer, Failure> {
        let is_grouped = options.property("group.id")?.is_some();
        if is_grouped && self.partition.is_some() {
            return Err(Failure::usage("--partition cannot be used with a group.id, whose offset it would overwrite"));
        }
        let from_beginning = self.from_beginning || self.offset.as_deref() == Some("earliest");
        let mut defaults = vec![
            ("auto.offset.reset", if from_beginning { "earliest" } else { "latest" }.to_owned()),
            ("allow.auto.create.topics", "true".to_owned()),
            ("client.id", "console-consumer".to_owned()),
        ];
        if self.partition.is_none() {
            defaults.push(("group.id", format!("console-consumer-{}", fastrand::u32(..))));
            defaults.push(("enable.auto.commit", is_grouped.to_string()));
        }
        for (name, default) in defaults {
            // `highwater consume` takes none of a group's properties from a file, but Kafka's tool does.
            let given = options.property(name)?.filter(|_| !(from_beginning && name == "auto.offset.reset"));
            let value = given.map_or(default, str::to_owned);
            options.set_by_flag(name, &value);
        }
        let mut consumer = options.consumer(|consumer| consumer)?;
        let Some(topic) = &self.topic else {
            consumer.subscribe_pattern(self.include.as_deref().unwrap_or_default())?;
            return Ok(consumer);
        };
        let Some(index) = self.partition else {
            consumer.subscribe([topic])?;
            return Ok(consumer);
        };
        let partition = TopicPartition::new(topic.as_str(), index.into());
        consumer.assign([partition.clone()])?;
        if let Some(offset) = self.offset.as_deref().filter(|offset| !["earliest", "latest"].contains(offset)) {
            let offset = offset.parse().ok().filter(|offset| *offset >= 0);
            let offset = offset.ok_or_else(|| Failure::usage("--offset must be a number, earliest or latest"))?;
            consumer.seek(&partition, offset)?;
        }
        Ok(consumer)
    }

    async fn print(
        &self,
        options: &Options,
        consumer: &mut Consumer,
        mut format: Format,
        progress: &mut Progress,
    ) -> Result<(), Failure> {
        // A negative limit is none.
        let most = self.max_messages.and_then(|most| usize::try_from(most).ok()).unwrap_or(usize::MAX);
        let patience = self.timeout_ms.and_then(|ms| u64::try_from(ms).ok()).map(Duration::from_millis);
        let mut output = tokio::io::stdout();
        let mut last_record = Instant::now();
        while progress.printed < most {
            progress.unprinted = match consumer.poll(POLL_TIMEOUT).await {
                Ok(records) => records,
                Err(error @ (ConsumeError::Truncated { .. } | ConsumeError::PollIntervalExceeded { .. })) => {
                    remark(format_args!("warning: {error}"));
                    continue;
                }
                Err(error) => return Err(error.into()),
            };
            if progress.unprinted.is_empty() {
                if let Some(patience) = patience.filter(|patience| last_record.elapsed() >= *patience) {
                    remark(format_args!("TimeoutException: no record came for {patience:?}"));
                    break;
                }
                continue;
            }
            for topic in progress.unprinted.iter().map(|record| record.partition.topic()) {
                if format.timestamp && !format.timestamp_types.contains_key(topic) {
                    format.timestamp_types.insert(topic.to_owned(), timestamp_type(options, topic).await);
                }
            }
            let count = progress.unprinted.len().min(most - progress.printed);
            let lines: Vec<_> = progress.unprinted[..count].iter().flat_map(|record| format.line(record)).collect();
            match async { output.write_all(&lines).await.and(output.flush().await) }.await {
                Ok(()) => drop(progress.unprinted.drain(..count)),
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
                Err(error) => return Err(Failure::Io("write the output", error)),
            }
            progress.printed += count;
            last_record = Instant::now();
        }
        Ok(())
    }

    fn format(&self) -> Result<Format, Failure> {
        if let Some(class) = self.formatter.as_ref().filter(|class| !class.ends_with(".DefaultMessageFormatter")) {
            return Err(lacks(format!("--formatter {class}")));
        }
        self.key_deserializer.iter().chain(&self.value_deserializer).try_for_each(|class| check_deserializer(class))?;
        let mut format = Format::default();
        for (name, value) in &self.property {
            match name.as_str() {
                "print.timestamp" => format.timestamp = is_true(value),
                "print.partition" => format.partition = is_true(value),
                "print.offset" => format.offset = is_true(value),
                "print.headers" => format.headers = is_true(value),
                "print.key" => format.key = is_true(value),
                "print.value" => format.value = is_true(value),
                "key.separator" => format.separator.clone_from(value),
                "line.separator" => format.line_separator.clone_from(value),
                "headers.separator" => format.headers_separator.clone_from(value),
                "null.literal" => format.null.clone_from(value),
                "key.deserializer" | "value.deserializer" | "headers.deserializer" => check_deserializer(value)?,
                "print.epoch" | "print.delivery" if is_true(value) => return Err(lacks(format!("--property {name}"))),
                _ => remark(format_args!("warning: --property {name} has no effect")),
            }
        }
        Ok(format)
    }
}

/// Returns the topic's kind of timestamp, or the default if this user may not read its settings.
async fn timestamp_type(options: &Options, topic: &str) -> String {
    let topic = Resource::Topic(topic.to_owned());
    let settings = async { options.helper_admin().ok()?.settings(&topic).await.ok() }.await.unwrap_or_default();
    let setting = settings.into_iter().find(|setting| setting.name == "message.timestamp.type");
    setting.and_then(|setting| setting.value).unwrap_or_else(|| "CreateTime".to_owned())
}

fn check_deserializer(class: &str) -> Result<(), Failure> {
    let is_plain = class.ends_with(".StringDeserializer") || class.ends_with(".ByteArrayDeserializer");
    if is_plain { Ok(()) } else { Err(lacks(format!("the deserializer {class}"))) }
}

impl Default for Format {
    fn default() -> Self {
        Self {
            timestamp: false,
            partition: false,
            offset: false,
            headers: false,
            key: false,
            value: true,
            separator: "\t".to_owned(),
            line_separator: "\n".to_owned(),
            headers_separator: ",".to_owned(),
            null: "null".to_owned(),
            timestamp_types: HashMap::new(),
        }
    }
}

impl Format {
    fn line(&self, record: &ConsumerRecord) -> Vec<u8> {
        let bytes = |data: &Option<bytes::Bytes>| data.as_deref().unwrap_or(self.null.as_bytes()).to_vec();
        let headers = || {
            let pairs = record.headers.iter().map(|each| [&each.name[..], b":", &bytes(&each.value)].concat());
            let pairs: Vec<_> = pairs.collect();
            if pairs.is_empty() { b"NO_HEADERS".to_vec() } else { pairs.join(self.headers_separator.as_bytes()) }
        };
        let fields = [
            self.timestamp_types
                .get(record.partition.topic())
                .map(|kind| format!("{kind}:{}", record.timestamp).into_bytes()),
            self.partition.then(|| format!("Partition:{}", record.partition.partition()).into_bytes()),
            self.offset.then(|| format!("Offset:{}", record.offset).into_bytes()),
            self.headers.then(headers),
            self.key.then(|| bytes(&record.key)),
            self.value.then(|| bytes(&record.value)),
        ];
        let mut line = fields.into_iter().flatten().collect::<Vec<_>>().join(self.separator.as_bytes());
        line.extend_from_slice(self.line_separator.as_bytes());
        line
    }
}
