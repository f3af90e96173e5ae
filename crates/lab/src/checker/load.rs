//! A producer that writes at a steady rate, and records the outcome of each write in a ledger.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use highwater_client::producer::{Acks, Receipt, SendError};
use highwater_client::{Producer, Record};
use tokio::sync::oneshot;
use tokio::time::{Instant, MissedTickBehavior, interval};
use tokio_util::task::AbortOnDropHandle;

use super::ledger::{HEADER, Ledger};
use super::verdict::Outcome;
use crate::Error;

const TICK: Duration = Duration::from_millis(10);
/// This is short, so that the producer leaves a frozen or isolated leader about as soon as the controller fences it.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
pub(super) const DELIVERY_TIMEOUT: Duration = Duration::from_secs(10);

/// A running load. Dropping it stops the writing at once.
#[derive(Debug)]
pub(crate) struct Load {
    stop: oneshot::Sender<()>,
    task: AbortOnDropHandle<()>,
}

/// `rate` is in records a second, over all `partitions`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub acks: Acks,
    pub rate: u32,
    pub partitions: i32,
}

impl Load {
    pub fn start(
        servers: &str,
        client_id: &str,
        ledger: Arc<Ledger>,
        writer: u32,
        shape: Shape,
    ) -> Result<Self, Error> {
        let mut builder = Producer::builder(servers)
            .client_id(client_id)
            .acks(shape.acks)
            .request_timeout(REQUEST_TIMEOUT)
            .delivery_timeout(DELIVERY_TIMEOUT)
            .max_block(DELIVERY_TIMEOUT);
        if shape.acks != Acks::All {
            // Without idempotence, only this keeps retries in order.
            builder = builder.max_in_flight(1);
        }
        let producer = builder.build().map_err(|error| Error::Invalid(error.to_string()))?;
        let (stop, stopped) = oneshot::channel();
        Ok(Self { stop, task: AbortOnDropHandle::new(tokio::spawn(run(producer, ledger, writer, shape, stopped))) })
    }

    /// Waits until every write has its outcome.
    pub async fn finish(self) {
        drop(self.stop);
        if let Err(error) = self.task.await
            && let Ok(panic) = error.try_into_panic()
        {
            std::panic::resume_unwind(panic);
        }
    }
}

async fn run(producer: Producer, ledger: Arc<Ledger>, writer: u32, shape: Shape, mut stopped: oneshot::Receiver<()>) {
    let began = Instant::now();
    let mut ticks = interval(TICK);
    let mut count = 0_u64;
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut pending = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            _ = &mut stopped => break,
            Some((number, result)) = pending.next() => ledger.close(number, outcome(result)),
            _ = ticks.tick() => {
                let due = (began.elapsed().as_secs_f64() * f64::from(shape.rate)) as u64 + 1;
                // Writes that were missed during a stall are skipped.
                count = count.max(due.saturating_sub(u64::from(shape.rate / 10 + 1)));
                while count < due {
                    let partition = (count % shape.partitions as u64) as i32;
                    let (number, value) = ledger.open(writer, partition);
                    let record = Record::new(&ledger.topic).partition(partition).header(HEADER, &ledger.tag);
                    count += 1;
                    match producer.send(record.value(&value)).await {
                        Ok(delivery) => pending.push(async move { (number, delivery.await) }),
                        Err(error) => {
                            ledger.close(number, outcome(Err(error)));
                            break;
                        }
                    }
                }
            }
        }
    }
    while let Some((number, result)) = pending.next().await {
        ledger.close(number, outcome(result));
    }
}

pub(super) fn outcome(result: Result<Receipt, SendError>) -> Outcome {
    match result {
        Ok(receipt) => Outcome::Acknowledged(receipt.offset),
        Err(error) if error.may_be_stored() => Outcome::Unknown,
        Err(_) => Outcome::Failed,
    }
}
