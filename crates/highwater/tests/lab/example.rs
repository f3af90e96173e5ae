//! The test that `docs/lab.md` shows.

use highwater_lab::{Cluster, Error};

#[tokio::test]
async fn no_record_is_lost_when_the_leader_loses_power() -> Result<(), Error> {
    let cluster = Cluster::builder().program(crate::PROGRAM).start().await?;
    let checker = cluster.checker("orders").start().await?;
    let leader = cluster.find("leader:orders/0").await?;

    cluster.power_cut(leader).await?;
    checker.wait_for(100).await?;
    assert_ne!(cluster.find("leader:orders/0").await?, leader);

    let verdict = checker.finish().await?;
    assert!(verdict.is_clean(), "{verdict}");
    Ok(())
}
