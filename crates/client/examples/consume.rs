//! Reads in a group until Ctrl-C, with manual commits and a rebalance listener. Start two to see them share.
//!
//! `cargo run -p highwater-client --example consume [BOOTSTRAP]`

use std::time::Duration;

use highwater_client::consumer::{Assignor, Control, OffsetReset, RebalanceListener, Utf8};
use highwater_client::{BoxError, Consumer, TopicPartition};

struct CommitBeforeLeaving;

impl RebalanceListener for CommitBeforeLeaving {
    async fn on_assigned(&mut self, _: &Control, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        partitions.iter().for_each(|partition| println!("now reading {partition}"));
        Ok(())
    }

    async fn on_revoked(&mut self, consumer: &Control, partitions: &[TopicPartition]) -> Result<(), BoxError> {
        consumer.commit_sync().await?;
        partitions.iter().for_each(|partition| println!("committed and gave up {partition}"));
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let bootstrap = std::env::args().nth(1).unwrap_or_else(|| "localhost:9092".to_owned());
    let mut consumer = Consumer::builder(bootstrap)
        .group("example")
        .assignors([Assignor::CooperativeSticky])
        .offset_reset(OffsetReset::Earliest)
        .auto_commit(false)
        .deserializers(Utf8, Utf8)
        .build()?;
    consumer.subscribe_with(["orders"], CommitBeforeLeaving)?;

    let mut interrupted = std::pin::pin!(tokio::signal::ctrl_c());
    loop {
        let polled = tokio::select! {
            polled = consumer.poll(Duration::from_secs(60)) => polled,
            _ = &mut interrupted => break,
        };
        match polled {
            Ok(records) => {
                for record in records {
                    println!("{} at {}: {:?} = {:?}", record.partition, record.offset, record.key, record.value);
                }
                // There is no need to wait for this commit. If it fails, the next commit or the listener's covers it.
                consumer.commit_async();
            }
            Err(error) => eprintln!("{error}"),
        }
    }
    Ok(consumer.close().await?)
}
