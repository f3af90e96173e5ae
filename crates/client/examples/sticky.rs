//! Sends the same keyless records with the sticky and the round-robin partitioner, and prints batch sizes and latency.
//!
//! Sticky fills a batch, which then leaves at once. Round robin feeds sixteen, and each waits out `linger.ms`.
//!
//! `cargo run --release -p highwater-client --example sticky [BOOTSTRAP]`

use std::time::{Duration, Instant};

use highwater_client::admin::NewTopic;
use highwater_client::producer::{Partitioner, RoundRobin, UniformSticky};
use highwater_client::{Admin, BoxError, Producer, Record};
use tokio::task::JoinSet;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let bootstrap = std::env::args().nth(1).unwrap_or_else(|| "localhost:9092".to_owned());
    let admin = Admin::builder(&bootstrap).build()?;
    let topic = format!("sticky-{}", std::process::id());
    admin.create_topic(&NewTopic::new(&topic).partitions(16)).await?;
    println!("partitioner  records/batch  bytes/batch  p50 ms  p99 ms");
    measure("sticky", UniformSticky::default(), &bootstrap, &topic).await?;
    measure("round robin", RoundRobin::default(), &bootstrap, &topic).await?;
    Ok(admin.delete_topic(&topic).await?)
}

/// Sends 2,000 records of 500 bytes a second, for two seconds.
async fn measure(name: &str, partitioner: impl Partitioner, bootstrap: &str, topic: &str) -> Result<(), BoxError> {
    let producer = Producer::builder(bootstrap).linger(Duration::from_millis(100)).partitioner(partitioner).build()?;
    let mut ticks = tokio::time::interval(Duration::from_micros(500));
    let mut timings = JoinSet::new();
    for _ in 0..4000 {
        ticks.tick().await;
        let start = Instant::now();
        let delivery = producer.send(Record::new(topic).value(&[b'x'; 500])).await?;
        timings.spawn(async move { delivery.await.map(|_| start.elapsed()) });
    }
    let mut latencies = timings.join_all().await.into_iter().collect::<Result<Vec<_>, _>>()?;
    latencies.sort();
    let percentile = |percent: usize| latencies[latencies.len() * percent / 100].as_secs_f64() * 1000.0;
    let stats = producer.stats();
    let records = stats.records / stats.batches;
    let bytes = stats.bytes / stats.batches;
    println!("{name:11}  {records:13}  {bytes:11}  {:6.1}  {:6.1}", percentile(50), percentile(99));
    Ok(())
}
