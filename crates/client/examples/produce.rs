//! Sends a few records, and prints where each was stored.
//!
//! `cargo run -p highwater-client --example produce [BOOTSTRAP]`

use std::time::Duration;

use highwater_client::producer::Compression;
use highwater_client::{BoxError, Producer, Record};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let bootstrap = std::env::args().nth(1).unwrap_or_else(|| "localhost:9092".to_owned());
    let producer =
        Producer::builder(bootstrap).linger(Duration::from_millis(5)).compression(Compression::Lz4).build()?;

    // Sending first and waiting afterwards lets the records share batches.
    let mut deliveries = Vec::new();
    for number in 0..10 {
        let customer = format!("customer-{}", number % 3);
        let order = format!("order {number}");
        let record = Record::new("orders").key(&customer).value(&order).header("source", "example");
        deliveries.push((producer.send(record).await?, order));
    }
    for (delivery, order) in deliveries {
        match delivery.await {
            Ok(receipt) => println!("{order}: partition {}, offset {:?}", receipt.partition, receipt.offset),
            Err(error) if error.may_be_stored() => println!("{order}: sending it again may duplicate it: {error}"),
            Err(error) => println!("{order}: it is safe to send again: {error}"),
        }
    }
    producer.close().await;
    Ok(())
}
