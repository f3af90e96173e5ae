//! `highwater log dump`: prints and verifies log files.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use base64::Engine;
use highwater_log::inspect::{Item, inspect};
use highwater_metadata::Offset;
use highwater_metadata::Reason;
use highwater_metadata::protocol::Truncation;
use highwater_wire::batch::{Batch, Marker, RecordRef};
use serde_json::{Value, json};

const EXAMPLES: &str = "\
Nothing is changed, and the broker may be running. The exit code is 1 if anything is damaged or cannot be read.

Examples:
  highwater log dump data/orders-0                             # every batch of a partition
  highwater log dump data/orders-0 --quiet                     # only what is wrong, and the totals
  highwater log dump data/orders-0/00000000000000000000.log --records
  highwater log dump data/set-aside/orders-0.cut-* --records --json";

/// Look at a broker's log files
#[derive(clap::Subcommand)]
pub enum Command {
    Dump(Arguments),
}

/// Print and verify a segment, a partition's directory or a set-aside tail
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Also print each record
    #[arg(long, conflicts_with = "quiet")]
    records: bool,
    /// Print only what is wrong, and the totals
    #[arg(long, short)]
    quiet: bool,
    /// Print a JSON object on each line
    #[arg(long)]
    json: bool,
}

struct Dump<'a, W> {
    arguments: &'a Arguments,
    output: W,
    batches: u64,
    records: u64,
    problems: u64,
    /// The log start offset of the partition that is being printed, if its checkpoint has it.
    log_start: Option<Offset>,
}

pub fn run(Command::Dump(arguments): Command) -> io::Result<ExitCode> {
    let output = BufWriter::new(io::stdout().lock());
    let mut dump = Dump { arguments: &arguments, output, batches: 0, records: 0, problems: 0, log_start: None };
    let result = arguments.paths.iter().try_for_each(|path| {
        dump.log_start = None;
        inspect(path, &mut |item| dump.item(item))
    });
    match result.and_then(|()| dump.totals()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error),
        _ => Ok(if dump.problems == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }),
    }
}

impl<W: Write> Dump<'_, W> {
    fn item(&mut self, item: Item<'_>) -> io::Result<()> {
        if let Item::Partition { start, .. } = item {
            self.log_start = start;
        }
        match item {
            Item::Batch { position, batch } => self.batch(position, batch),
            Item::Damage { from, to, start, end } => {
                // Deleted records are neither served nor repaired, and go with their segment.
                let deleted = to.zip(self.log_start).is_some_and(|(to, log_start)| to <= log_start);
                self.problems += u64::from(!deleted);
                let label = if deleted { "deleted, and damaged" } else { "DAMAGED" };
                let offsets = to.map_or(format!("offsets from {from} on"), |to| format!("offsets {from}..{to}"));
                self.print(
                    || format!("{label}: {offsets}, bytes {start}..{end} of the segment"),
                    || {
                        json!({
                            "kind": "damage", "from": from, "to": to, "start_position": start, "end_position": end,
                            "deleted": deleted,
                        })
                    },
                )
            }
            Item::Problem(message) => self.problem(&message),
            _ if self.arguments.quiet => Ok(()),
            Item::Partition { topic_id, start, recovery_point } => self.print(
                || {
                    let topic = topic_id.map_or("unknown".to_owned(), |id| id.to_string());
                    match start.zip(recovery_point) {
                        Some((start, point)) => format!("topic id {topic}, log start {start}, recovery point {point}"),
                        None => format!("topic id {topic}, no checkpoint"),
                    }
                },
                || json!({"kind": "partition", "topic_id": topic_id, "log_start": start, "recovery_point": recovery_point}),
            ),
            Item::SetAside { log, time, truncation } => {
                let Truncation { from, to, epoch, leader_epoch, committed, kept_at, cause, .. } = truncation;
                let kept = if kept_at.is_some() { "" } else { "; the records are not kept" };
                let reason = Reason::Diverged { leader_epoch: *leader_epoch, cause: cause.clone() };
                self.print(
                    || {
                        format!(
                            "offsets {from}..{to}, cut from {} at {} because {reason}; \
                             {committed} known to be committed{kept}",
                            log.escape_debug(),
                            time_text(time.0)
                        )
                    },
                    || {
                        json!({
                            "kind": "set_aside", "log": log, "time": time, "from": from, "to": to, "epoch": epoch,
                            "leader_epoch": leader_epoch, "committed": committed, "kept": kept_at.is_some(),
                        })
                    },
                )
            }
            Item::Segment { path, base, size } => self.print(
                || format!("segment {}, {size} bytes", path.display()),
                || json!({"kind": "segment", "path": path.to_string_lossy(), "base_offset": base, "size": size}),
            ),
        }
    }

    fn batch(&mut self, position: u64, batch: Batch<'_>) -> io::Result<()> {
        let base = batch.base_offset();
        let next = batch.next_offset();
        let count = batch.record_count();
        self.batches += 1;
        if !self.arguments.quiet {
            let codec = batch.codec().map_or("unknown".to_owned(), |codec| codec.to_string());
            let epoch = batch.leader_epoch();
            let size = batch.size();
            let time = batch.max_timestamp();
            let producer = batch.producer();
            let marker = Marker::parse(batch);
            self.print(
                || {
                    let producer = producer_text(batch, marker);
                    format!(
                        "  offsets {base}..{next}  records {count}  epoch {epoch}  position {position}  bytes {size}  \
                         codec {codec}  time {}{producer}",
                        time_text(time)
                    )
                },
                || {
                    json!({
                        "kind": "batch", "base_offset": base, "last_offset": batch.last_offset(), "records": count,
                        "leader_epoch": epoch, "position": position, "size": size, "codec": codec,
                        "max_timestamp": time, "log_append_time": batch.is_log_append_time(),
                        "producer": producer.map(|producer| {
                            json!({"id": producer.id, "epoch": producer.epoch, "base_sequence": producer.base_sequence})
                        }),
                        "transactional": batch.is_transactional(), "control": batch.is_control(),
                        "marker": marker.map(|marker| {
                            json!({
                                "outcome": outcome(marker), "coordinator_epoch": marker.coordinator_epoch,
                                "first_offset": marker.first_offset,
                            })
                        }),
                    })
                },
            )?;
        }
        let payload = batch.payload(i32::MAX as usize);
        let mut error = payload.as_ref().err().cloned();
        for record in payload.iter().flat_map(|payload| payload.records()) {
            match record {
                // The batch's own line shows what a marker says.
                Ok(_) if batch.is_control() => {}
                Ok(record) => self.record(&record)?,
                Err(cause) => error = Some(cause),
            }
        }
        error.map_or(Ok(()), |error| self.problem(&format!("at offset {base}, {error}")))
    }

    fn record(&mut self, record: &RecordRef<'_>) -> io::Result<()> {
        self.records += 1;
        if !self.arguments.records {
            return Ok(());
        }
        let &RecordRef { offset, timestamp, key, value, .. } = record;
        self.print(
            || {
                let header = |(key, value)| format!("  header {}={}", quoted(Some(key)), quoted(value));
                let headers: String = record.headers().map(header).collect();
                format!("    {offset}  {}  key {}  value {}{headers}", time_text(timestamp), quoted(key), quoted(value))
            },
            || {
                let header = |(key, value)| json!({"key": bytes_json(Some(key)), "value": bytes_json(value)});
                json!({
                    "kind": "record", "offset": offset, "timestamp": timestamp, "key": bytes_json(key),
                    "value": bytes_json(value), "headers": record.headers().map(header).collect::<Value>(),
                })
            },
        )
    }

    fn problem(&mut self, message: &str) -> io::Result<()> {
        self.problems += 1;
        self.print(|| format!("PROBLEM: {message}"), || json!({"kind": "problem", "message": message}))
    }

    fn totals(&mut self) -> io::Result<()> {
        let Self { batches, records, problems, .. } = *self;
        self.print(
            || format!("batches {batches}, records {records}, problems {problems}"),
            || json!({"kind": "totals", "batches": batches, "records": records, "problems": problems}),
        )?;
        self.output.flush()
    }

    fn print(&mut self, text: impl FnOnce() -> String, json: impl FnOnce() -> Value) -> io::Result<()> {
        if self.arguments.json { writeln!(self.output, "{}", json()) } else { writeln!(self.output, "{}", text()) }
    }
}

/// Returns the end of a batch's line, which says who wrote it and what part it has in a transaction.
fn producer_text(batch: Batch<'_>, marker: Option<Marker>) -> String {
    let Some(producer) = batch.producer() else { return String::new() };
    let who = format!("producer {} epoch {}", producer.id, producer.epoch);
    match marker {
        Some(marker) => {
            let first = marker.first_offset.map_or("none".to_owned(), |offset| offset.to_string());
            format!(
                "  {} marker  {who}  coordinator epoch {}  first offset {first}",
                outcome(marker),
                marker.coordinator_epoch
            )
        }
        None if batch.is_control() => format!("  control batch without a marker  {who}"),
        None if batch.is_transactional() => format!("  {who} sequence {}  transactional", producer.base_sequence),
        None => format!("  {who} sequence {}", producer.base_sequence),
    }
}

fn outcome(marker: Marker) -> &'static str {
    if marker.committed { "commit" } else { "abort" }
}

/// Quotes and escapes bytes, so that a record cannot send control codes to the terminal.
fn quoted(bytes: Option<&[u8]>) -> String {
    bytes.map_or("null".to_owned(), |bytes| match str::from_utf8(bytes) {
        Ok(text) => format!("{text:?}"),
        Err(_) => format!("\"{}\"", bytes.escape_ascii()),
    })
}

/// Returns a string if the bytes are text, and otherwise an object that holds them in Base64.
fn bytes_json(bytes: Option<&[u8]>) -> Value {
    bytes.map_or(Value::Null, |bytes| match str::from_utf8(bytes) {
        Ok(text) => text.into(),
        Err(_) => json!({"base64": base64::engine::general_purpose::STANDARD.encode(bytes)}),
    })
}

fn time_text(millis: i64) -> String {
    match jiff::Timestamp::from_millisecond(millis) {
        Ok(time) if millis >= 0 => format!("{time:.3}"),
        _ => millis.to_string(),
    }
}
