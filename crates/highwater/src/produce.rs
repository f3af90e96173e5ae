//! `highwater produce`: a record for each line of standard input.

use std::collections::VecDeque;
use std::fmt::Display;
use std::pin::pin;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use highwater_client::producer::{Delivery, Receipt, SendCause, SendError};
use highwater_client::{Producer, Record, TransactionError};
use serde::Serialize;
use tokio::io::AsyncReadExt;

use crate::failure::Failure;
use crate::lines::{BadLine, LineSplitter, Problem};
use crate::options::{Options, Selector, name_and_value, short_name};
use crate::output::{remark, show};
use crate::reach::check_writable;
use crate::record_json::{Data, JsonRecord};
use crate::signals::interruption;

const EXAMPLES: &str = "\
The input is UTF-8, or UTF-16 with a byte-order mark, and its records are UTF-8. Lines end with LF, CR LF or CR. Empty
lines at the end are not records.

With --transactional-id, the whole input is one transaction, which is committed when the input ends. A bad line, a record
that fails, SIGINT or SIGTERM aborts it. It must end within 60 seconds of its first record, or the cluster aborts it and
the command fails; until then it holds back read_committed consumers. For a longer input, raise -X transaction.timeout.ms
up to the broker's transaction.max.timeout.ms (15 minutes by default), or split the input.

Examples:
  echo hello | highwater produce orders
  printf 'alice:3 apples\\nbob:1 pear\\n' | highwater produce orders --key-separator :
  highwater produce orders -X compression.type=zstd < orders.txt
  highwater produce orders --transactional-id import -X transaction.timeout.ms=600000 < orders.txt
  highwater consume orders --from-beginning --exit --json | highwater produce copy --json";
/// How long a topic that does not exist is given to be created.
pub const TOPIC_WAIT: Duration = Duration::from_secs(5);
const MAX_LINE_BYTES: usize = 256 << 20;
const READ_BYTES: usize = 256 << 10;
const MAX_UNSETTLED: usize = 1 << 20;
const MAX_ERRORS_SHOWN: u64 = 10;

/// Write a record for each line of standard input; exit with 1 if any is not acknowledged
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[arg(value_name = "TOPIC[/PARTITION]")]
    target: Selector,
    /// Take what comes before this in each line as the key
    #[arg(long, value_name = "TEXT", conflicts_with = "json", value_parser = NonEmptyStringValueParser::new())]
    key_separator: Option<String>,
    /// Add a header to every record
    #[arg(short = 'H', long = "header", value_name = "NAME=VALUE", value_parser = name_and_value)]
    headers: Vec<(String, String)>,
    /// Take the input as bytes, not as text: every LF ends a record, and nothing else is changed
    #[arg(long, conflicts_with = "json")]
    binary: bool,
    /// With --json, write each record to the partition that it names
    #[arg(long, requires = "json")]
    keep_partitions: bool,
    /// Write all of the input or none of it, in one transaction. This fences any other producer with the same id
    #[arg(long, value_name = "ID", value_parser = short_name)]
    transactional_id: Option<String>,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Default, Serialize)]
struct SendCounts {
    acknowledged: u64,
    not_stored: u64,
    may_be_stored: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    transaction: Option<Outcome>,
    /// The deliveries in flight, with their line numbers.
    #[serde(skip)]
    unsettled: VecDeque<(u64, Delivery)>,
}

/// How the transaction ended.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    Committed,
    /// It is aborted, or will be at its timeout.
    Aborted,
    Unknown,
}

pub async fn run(arguments: Arguments) -> Result<ExitCode, Failure> {
    let options = &arguments.options;
    let producer = options.producer(|producer| {
        let producer = producer.linger(Duration::from_millis(5));
        match &arguments.transactional_id {
            Some(id) => producer.transactional_id(id).max_block(options.timeout),
            None => producer.max_block(TOPIC_WAIT),
        }
    })?;
    check_writable(&options.helper_admin()?, &arguments.target).await?;
    let mut counts = SendCounts::default();
    // After bad input outside of a transaction, the lines before it are still delivered and counted.
    let reading = if arguments.transactional_id.is_some() {
        producer.init_transactions().await?;
        producer.begin_transaction()?;
        let (outcome, result) = arguments.send_transaction(&producer, &mut counts).await;
        counts.transaction = Some(outcome);
        counts.settle_finished();
        result
    } else {
        let reading = arguments.send_lines(&producer, &mut counts).await;
        producer.close().await;
        while counts.settle_one().await.is_some() {}
        reading
    };
    show(options.json, &counts, |_| String::new())?;
    reading?;
    match counts.failed() {
        0 => Ok(ExitCode::SUCCESS),
        failed => Err(Failure::Refused(format!(
            "{failed} of {} records were not acknowledged; {} of those may be stored",
            failed + counts.acknowledged,
            counts.may_be_stored
        ))),
    }
}

/// Sends a record, and waits for as long as the buffer is full. The delivery timeout frees it eventually.
pub async fn send_waiting(
    producer: &Producer,
    record: Record<'_, Option<&[u8]>, Option<&[u8]>>,
) -> Result<Delivery, SendError> {
    loop {
        match producer.send(record.clone()).await {
            Err(error) if matches!(error.cause(), SendCause::BufferFull { .. }) => {}
            result => return result,
        }
    }
}

fn stop_at(number: u64, problem: impl Display) -> Failure {
    Failure::Refused(format!("line {number}: {problem}; the rest of the input was not sent"))
}

/// Aborts after `failure`, and returns an error that also says what has become of the transaction.
async fn abort(producer: &Producer, failure: Failure) -> Failure {
    let aborted = tokio::select! {
        aborted = producer.abort_transaction() => aborted.is_ok(),
        _ = interruption() => false,
    };
    let fate = if aborted { "the transaction was aborted" } else { "nothing was committed" };
    let problem = match failure {
        Failure::Refused(problem) => problem,
        Failure::Transaction(error) => error.cause().map_or_else(|| error.to_string(), ToString::to_string),
        failure => failure.to_string(),
    };
    Failure::Refused(format!("{problem}; {fate}"))
}

impl Arguments {
    /// Sends the input in the open transaction, and ends that.
    async fn send_transaction(&self, producer: &Producer, counts: &mut SendCounts) -> (Outcome, Result<(), Failure>) {
        let mut interrupted = pin!(interruption());
        let sending = async {
            self.send_lines(producer, counts).await?;
            producer.flush().await;
            // Ctrl-C ends the input of a pipe too, and that end must not be taken for a reason to commit.
            tokio::task::yield_now().await;
            Ok(())
        };
        let sent = tokio::select! {
            biased;
            signalled = &mut interrupted => Err(match signalled {
                Ok(()) => Failure::Refused("interrupted".to_owned()),
                Err(error) => Failure::Io("listen for signals", error),
            }),
            sent = sending => sent,
        };
        if let Err(failure) = sent {
            return (Outcome::Aborted, Err(abort(producer, failure).await));
        }
        let problem = tokio::select! {
            committed = producer.commit_transaction() => match committed {
                Ok(()) => return (Outcome::Committed, Ok(())),
                Err(error) if error.may_be_committed() => error.to_string(),
                Err(error) => return (Outcome::Aborted, Err(abort(producer, error.into()).await)),
            },
            _ = interrupted => "interrupted: the transaction may or may not be committed".to_owned(),
        };
        (Outcome::Unknown, Err(Failure::Refused(format!("{problem}; see `highwater transaction describe`"))))
    }

    async fn send_lines(&self, producer: &Producer, counts: &mut SendCounts) -> Result<(), Failure> {
        let mut lines =
            if self.binary { LineSplitter::binary(MAX_LINE_BYTES) } else { LineSplitter::text(MAX_LINE_BYTES) };
        let mut input = tokio::io::stdin();
        let mut piece = vec![0; READ_BYTES];
        // Empty lines of text are held back until another line shows that they are not the last.
        let mut first_unsent = 1;
        while lines.is_open() {
            // Failures are reported as they happen, even while waiting for input.
            tokio::select! {
                biased;
                read = input.read(&mut piece), if counts.unsettled.len() < MAX_UNSETTLED => {
                    let count = read.map_err(|error| Failure::Io("read the input", error))?;
                    lines.push(&piece[..count]);
                }
                Some(()) = counts.settle_one() => continue,
            }
            while let Some((number, line)) = lines.next_line().map_err(|bad| self.refuse(bad))? {
                if line.is_empty() && !self.binary {
                    continue;
                }
                for empty in first_unsent..number {
                    self.send_line(empty, &[], producer, counts).await?;
                }
                self.send_line(number, line, producer, counts).await?;
                first_unsent = number + 1;
            }
        }
        Ok(())
    }

    async fn send_line(
        &self,
        number: u64,
        line: &[u8],
        producer: &Producer,
        counts: &mut SendCounts,
    ) -> Result<(), Failure> {
        let Some(parsed) = self.parse(line).map_err(|problem| stop_at(number, problem))? else { return Ok(()) };
        match send_waiting(producer, self.record(&parsed)).await {
            Ok(delivery) => counts.unsettled.push_back((number, delivery)),
            Err(error) => match error.cause() {
                // An earlier line has failed the transaction.
                SendCause::Transaction(error) => return Err(TransactionError::clone(error).into()),
                SendCause::TooLarge { .. } if self.transactional_id.is_none() => counts.count(number, Err(error)),
                _ => return Err(stop_at(number, error)),
            },
        }
        counts.settle_finished();
        Ok(())
    }

    fn refuse(&self, BadLine { number, problem }: BadLine) -> Failure {
        match problem {
            Problem::NotText if !self.options.json => {
                stop_at(number, format_args!("{problem} (convert it, or pass --binary to send its bytes as they are)"))
            }
            _ => stop_at(number, problem),
        }
    }

    /// Returns `None` for a blank line where each record needs JSON or a key.
    fn parse<'a>(&self, line: &'a [u8]) -> Result<Option<JsonRecord<'a>>, String> {
        if self.options.json {
            let parsed = (!line.trim_ascii().is_empty()).then(|| serde_json::from_slice(line)).transpose();
            return parsed.map_err(|error| format!("it is not a record as `consume --json` prints them ({error})"));
        }
        let (key, value) = match &self.key_separator {
            Some(_) if line.is_empty() => return Ok(None),
            Some(separator) => {
                let at = line.windows(separator.len()).position(|window| window == separator.as_bytes());
                let at = at.ok_or_else(|| format!("it has no key separator {separator:?}"))?;
                (Some(Data(line[..at].into())), &line[at + separator.len()..])
            }
            None => (None, line),
        };
        Ok(Some(JsonRecord { key, value: Some(Data(value.into())), ..JsonRecord::default() }))
    }

    fn record<'a>(&'a self, parsed: &'a JsonRecord<'a>) -> Record<'a, Option<&'a [u8]>, Option<&'a [u8]>> {
        let bytes = |data: &'a Option<Data<'a>>| data.as_ref().map(|data| &*data.0);
        let mut record = Record::new(&self.target.topic).key(bytes(&parsed.key)).value(bytes(&parsed.value));
        if let Some(partition) = self.target.partition.or(parsed.partition.filter(|_| self.keep_partitions)) {
            record = record.partition(partition);
        }
        if let Some(timestamp) = parsed.timestamp {
            record = record.timestamp(timestamp);
        }
        let record =
            parsed.headers.iter().fold(record, |record, each| record.raw_header(&each.name.0, bytes(&each.value)));
        self.headers.iter().fold(record, |record, (name, value)| record.header(name, value))
    }
}

impl SendCounts {
    fn failed(&self) -> u64 {
        self.not_stored + self.may_be_stored
    }

    /// Waits for the oldest record. Cancelling it loses nothing.
    async fn settle_one(&mut self) -> Option<()> {
        let result = (&mut self.unsettled.front_mut()?.1).await;
        let (number, _) = self.unsettled.pop_front()?;
        self.count(number, result);
        Some(())
    }

    /// Counts the oldest records, as far as they have results.
    fn settle_finished(&mut self) {
        while let Some((number, Some(result))) = self.unsettled.front().map(|(number, front)| (*number, front.result()))
        {
            self.unsettled.pop_front();
            self.count(number, result);
        }
    }

    fn count(&mut self, number: u64, result: Result<Receipt, SendError>) {
        match &result {
            Ok(_) => self.acknowledged += 1,
            Err(error) if error.may_be_stored() => self.may_be_stored += 1,
            Err(_) => self.not_stored += 1,
        }
        if let (Err(error), ..=MAX_ERRORS_SHOWN) = (result, self.failed())
            && !matches!(error.cause(), SendCause::Aborted | SendCause::Transaction(_))
        {
            remark(format_args!("line {number}: {error}"));
        }
    }
}
