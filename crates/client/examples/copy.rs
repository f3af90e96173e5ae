//! Copies `orders` to `invoices` exactly once, until Ctrl-C: each poll's output and offsets are one transaction.
//!
//! `cargo run -p highwater-client --example copy [BOOTSTRAP]`

use std::time::Duration;

use highwater_client::consumer::{OffsetReset, Utf8};
use highwater_client::{BoxError, Consumer, ConsumerRecord, IsolationLevel, Producer, Record, TransactionError};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let bootstrap = std::env::args().nth(1).unwrap_or_else(|| "localhost:9092".to_owned());
    // Each running copy needs an id of its own. A restart under the same id aborts what the last run left open.
    let producer = Producer::builder(&bootstrap).transactional_id("invoicing-1").build()?;
    producer.init_transactions().await?;
    let mut consumer = Consumer::builder(&bootstrap)
        .group("invoicing")
        .isolation_level(IsolationLevel::ReadCommitted)
        .offset_reset(OffsetReset::Earliest)
        .auto_commit(false)
        .deserializers(Utf8, Utf8)
        .build()?;
    consumer.subscribe(["orders"])?;

    let mut interrupted = std::pin::pin!(tokio::signal::ctrl_c());
    loop {
        let orders = tokio::select! {
            polled = consumer.poll(Duration::from_secs(60)) => polled?,
            _ = &mut interrupted => break,
        };
        if orders.is_empty() {
            continue;
        }
        producer.begin_transaction()?;
        // The commit reports any record or offset that has failed, so there is one place to handle errors.
        send_invoices(&producer, &orders).await;
        let _ = producer.send_offsets_to_transaction(consumer.positions(), consumer.group_metadata()?).await;
        if finish(&producer).await? {
            println!("invoiced {} orders", orders.len());
        } else {
            consumer.seek_to_committed();
        }
    }
    Ok(consumer.close().await?)
}

async fn send_invoices(producer: &Producer, orders: &[ConsumerRecord<String, String>]) {
    for order in orders {
        let invoice = format!("invoice for {}", order.value.as_deref().unwrap_or("nothing"));
        if producer.send(Record::new("invoices").value(&invoice)).await.is_err() {
            return;
        }
    }
}

/// Commits, or aborts if it must. Returns whether the transaction is committed.
async fn finish(producer: &Producer) -> Result<bool, TransactionError> {
    loop {
        match producer.commit_transaction().await {
            Ok(()) => return Ok(true),
            Err(error @ TransactionError::CommitUnknown { .. }) => eprintln!("{error}"),
            Err(error @ TransactionError::Abortable { .. }) => {
                eprintln!("{error}");
                match producer.abort_transaction().await {
                    Err(TransactionError::Abortable { .. }) => {}
                    aborted => return aborted.map(|()| false),
                }
            }
            Err(fatal) => return Err(fatal),
        }
    }
}
