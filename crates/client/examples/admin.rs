//! Creates a topic, changes it, describes it and deletes it, and shows the lag of every group.
//!
//! `cargo run -p highwater-client --example admin [BOOTSTRAP]`

use highwater_client::admin::{NewTopic, Resource, SettingChange};
use highwater_client::{Admin, BoxError};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let bootstrap = std::env::args().nth(1).unwrap_or_else(|| "localhost:9092".to_owned());
    let admin = Admin::builder(bootstrap).build()?;
    let brokers = admin.describe_cluster().await?.brokers;
    brokers.iter().for_each(|broker| println!("broker {} at {}", broker.id, broker.address));

    let name = format!("example-{}", std::process::id());
    admin.create_topic(&NewTopic::new(&name).partitions(2).replication_factor(brokers.len().min(3) as i16)).await?;
    admin.grow_topic(&name, 3).await?;
    admin.alter_settings(&Resource::Topic(name.clone()), &[SettingChange::set("retention.ms", "3600000")]).await?;
    for each in admin.describe_topic(&name).await?.partitions {
        println!(
            "{name}/{}: leader {:?}, replicas {:?}, ISR {:?}",
            each.partition, each.leader, each.replicas, each.isr
        );
    }
    admin.delete_topic(&name).await?;

    for group in admin.list_groups().await? {
        for offset in admin.describe_group(&group.id).await?.offsets {
            println!("group {}, {}: lag {:?}", group.id, offset.partition, offset.lag());
        }
    }
    Ok(())
}
