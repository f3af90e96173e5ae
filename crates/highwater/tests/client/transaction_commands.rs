//! Transactions on the command line, and lag in logs with markers.

use highwater_client::Record;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::command_line::{finish, spawn};
use crate::support::{Site, TOPIC, deliver, initialized, partition, until};

const READ_COMMITTED: &str = "consume orders --from-beginning --exit --isolation read_committed";

#[tokio::test]
async fn produce_commits_all_of_its_input_or_none() {
    let site = Site::with_topic(&[&[1]], &[]).await;
    let produce = "produce orders --transactional-id import";
    let committed = site.pipe("{\"value\":\"1\"}\n", &format!("{produce} --json")).await.succeeds();
    assert!(
        committed.contains(r#""acknowledged":1"#) && committed.contains(r#""transaction":"committed""#),
        "{committed}"
    );
    site.pipe("", produce).await.succeeds();
    let bad = site.pipe("a:2\nno key\n", &format!("{produce} --key-separator :")).await;
    assert!(bad.errors.contains("line 2"), "{bad:?}");
    bad.fails_with("the transaction was aborted");

    let start_open = async |options: &str| {
        let end = site.await_stable(0).await;
        let mut child = spawn(&site.bootstrap, &format!("{produce}{options}"));
        let mut input = child.stdin.take().unwrap();
        input.write_all(b"open\n").await.unwrap();
        until("the record", async || {
            site.json("topic describe orders").await[0]["partitions"][0]["end_offset"].as_i64() > Some(end)
        })
        .await;
        (child, input)
    };
    let (child, _input) = start_open("").await;
    site.write(0, 3..4).await;
    assert_eq!(site.run(READ_COMMITTED).await.succeeds(), "1\n");
    assert!(site.run("consume orders --from-beginning --exit").await.succeeds().ends_with("open\n3\n"));
    kill_process(Pid::from_raw(child.id().unwrap() as i32).unwrap(), Signal::INT).unwrap();
    finish(child).await.fails_with("interrupted; the transaction was aborted");

    let (child, input) = start_open(" -X transaction.timeout.ms=1000").await;
    site.await_stable(0).await;
    drop(input);
    finish(child).await.fails_with("(PRODUCER_FENCED); nothing was committed");

    // The log now ends with an aborted record and its marker.
    assert_eq!(site.run(READ_COMMITTED).await.succeeds(), "1\n3\n");
    assert!(site.run("consume orders --from-beginning --exit").await.succeeds().ends_with("3\nopen\n"));
    assert_eq!(site.run("produce orders -X transactional.id=import").await.code, Some(2));
}

#[tokio::test]
async fn an_operator_finds_and_aborts_open_transactions_and_the_dump_shows_the_markers() {
    let site = Site::with_topic(&[&[1], &[1]], &[]).await;
    assert_eq!(site.json("transaction list").await, json!([]));
    let mut producers = Vec::new();
    for id in ["a", "b", "c"] {
        let producer = initialized(site.transactional(id)).await;
        producer.begin_transaction().unwrap();
        deliver(&producer, 0, 0..1).await;
        deliver(&producer, 1, 0..1).await;
        producers.push(producer);
    }
    producers[2].commit_transaction().await.unwrap();
    until("the commit to complete", async || site.json("transaction list --open").await.as_array().unwrap().len() == 2)
        .await;
    assert_eq!(site.json("transaction list").await[2]["state"], "CompleteCommit");
    let described = site.json("transaction describe b").await;
    assert_eq!((&described["state"], &described["partitions"]), (&json!("Ongoing"), &json!(["orders/0", "orders/1"])));
    let open = site.json("transaction describe --topic orders/0").await;
    assert_eq!((&open[1]["producer_id"], &open[1]["first_offset"]), (&described["producer_id"], &json!(1)));
    let all = site.admin.describe_transactions(["a", "nobody"]).await;
    assert!(all["a"].is_ok() && all["nobody"].is_err(), "{all:?}");

    assert_eq!(site.run("transaction abort a").await.succeeds(), "Aborted the transaction of a.\n");
    let by_producer = format!("transaction abort --topic orders/0 --producer-id {}", described["producer_id"]);
    site.run(&by_producer).await.succeeds();
    site.run(&by_producer).await.fails_with("has no open transaction in orders/0");
    site.run("transaction abort c").await.fails_with("has no ongoing transaction");
    site.run("transaction abort nobody").await.fails_with("no such transactional id");
    for mistake in
        ["", " --topic orders/0", " --topic orders --producer-id 1", " a --producer-id 1", " --producer-id 1"]
    {
        assert_eq!(site.run(&format!("transaction abort{mistake}")).await.code, Some(2), "{mistake}");
    }
    for producer in &producers[..2] {
        assert!(producer.commit_transaction().await.unwrap_err().is_fenced());
    }
    assert_eq!(site.read_committed(1).await, [0]);

    site.cluster.stop(1).await.unwrap();
    let directory = site.cluster.node(1).unwrap().data_directory().join("orders-0");
    let dump = format!("log dump {}", directory.display());
    let text = site.run(&dump).await.succeeds();
    assert_eq!(
        ["  transactional", "commit marker", "abort marker"].map(|word| text.matches(word).count()),
        [3, 1, 2],
        "{text}"
    );
    let lines = site.run(&format!("{dump} --json")).await.succeeds();
    let items = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let markers: Vec<_> =
        items.filter(|item| item["marker"].is_object()).map(|item| item["marker"]["first_offset"].clone()).collect();
    assert_eq!(markers, [2, 0, 1]);

    let index = directory.join("00000000000000000000.abortindex");
    let intact = std::fs::read(&index).unwrap();
    let mut flipped = intact.clone();
    flipped[5] ^= 1;
    let (first, second) = intact.split_at(intact.len() / 2);
    for wrong in [&flipped, first, &[second, first].concat()] {
        std::fs::write(&index, wrong).unwrap();
        assert!(site.run(&dump).await.fails_with("").contains("the .abortindex file"));
    }
}

#[tokio::test]
async fn markers_and_aborted_records_at_the_end_are_no_lag() {
    let site = Site::with_topic(&[&[1], &[1]], &[]).await;
    let producer = initialized(site.transactional("shop")).await;
    let large = "x".repeat(500);
    let transact = async |batches: usize, commit: bool| {
        producer.begin_transaction().unwrap();
        for index in [0, 1].repeat(batches) {
            producer.send(Record::new(TOPIC).partition(index).value(&large)).await.unwrap().await.unwrap();
        }
        if commit { producer.commit_transaction().await } else { producer.abort_transaction().await }.unwrap();
        site.await_stable(0).await;
        site.await_stable(1).await;
    };
    let lag_at = async |offset: i64| {
        site.admin.set_group_offsets("g", &[(partition(0), offset), (partition(1), offset)].into()).await.unwrap();
        let lag = site.json("group describe g").await["lag"].as_i64().unwrap();
        let sample = format!("highwater_group_lag_records{{group=\"g\",topic=\"orders\"}} {lag}\n");
        until("the metric to agree", async || site.scrape(1).await.contains(&sample)).await;
        lag
    };
    transact(2, true).await;
    assert_eq!([lag_at(2).await, lag_at(1).await, lag_at(3).await], [0, 2, 0]);
    transact(3, false).await;
    transact(1, false).await;
    assert_eq!([lag_at(2).await, lag_at(4).await, lag_at(0).await], [0, 0, 4]);
    // Offset 9 is a committed record, so all that lies before it counts.
    transact(1, true).await;
    assert_eq!([lag_at(2).await, lag_at(10).await], [16, 0]);
}

#[tokio::test]
async fn access_rules_name_transactional_ids() {
    let cluster = highwater_lab::Cluster::builder().program(env!("CARGO_BIN_EXE_highwater")).brokers(1).controllers(1);
    let cluster = cluster.setting("authorizer.class.name", "org.apache.kafka.metadata.authorizer.StandardAuthorizer");
    let cluster = cluster.setting("super.users", "User:ANONYMOUS").start().await.unwrap();
    let run = async |line: &str| finish(spawn(&cluster.bootstrap_servers(), line)).await;
    let rules = "shop --producer --topic orders --transactional-id checkout --transactional-id-prefix import-";
    assert_eq!(run(&format!("acl add {rules}")).await.succeeds().matches("transactional-id").count(), 4);
    until("the rules to be listed", async || {
        run("acl list --transactional-id import-7").await.succeeds().matches("prefixed").count() == 2
    })
    .await;
    assert_eq!(run("acl add shop --operation read --transactional-id checkout").await.code, Some(2));
    assert!(run(&format!("acl remove {rules}")).await.errors.contains("Removed 7 rules"));
}
