//! A custom partitioner that keeps partition 0 for urgent records, and fills one batch at a time with the rest.
//!
//! `cargo run -p highwater-client --example partitioner [BOOTSTRAP]`

use highwater_client::admin::NewTopic;
use highwater_client::producer::{Partitioner, Placement};
use highwater_client::{Admin, BoxError, ErrorCode, Producer, Record};

#[derive(Default)]
struct FastLane {
    batches: i32,
}

impl Partitioner for FastLane {
    fn partition(&mut self, record: &Placement<'_>) -> i32 {
        match record.partition_count() - 1 {
            others if others == 0 || record.key() == Some(b"urgent") => 0,
            others => 1 + self.batches % others,
        }
    }

    fn on_new_batch(&mut self, record: &Placement<'_>, chosen: i32) -> i32 {
        if chosen != 0 {
            self.batches = (self.batches + 1) % (record.partition_count() - 1);
        }
        self.partition(record)
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let bootstrap = std::env::args().nth(1).unwrap_or_else(|| "localhost:9092".to_owned());
    match Admin::builder(&bootstrap).build()?.create_topic(&NewTopic::new("tickets").partitions(4)).await {
        Err(error) if error.code() != Some(ErrorCode::TOPIC_ALREADY_EXISTS) => return Err(error.into()),
        _ => {}
    }
    let producer = Producer::builder(bootstrap).partitioner(FastLane::default()).build()?;
    for priority in ["normal", "urgent", "normal", "normal", "urgent"] {
        let receipt = producer.send(Record::new("tickets").key(priority).value("help")).await?.await?;
        println!("{priority}: partition {}", receipt.partition);
    }
    Ok(())
}
