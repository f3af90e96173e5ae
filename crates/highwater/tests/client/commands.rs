//! The command line, as a user and a script see it.

use highwater_client::{Producer, Record};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::command_line::{finish, spawn};
use crate::support::{Site, TOPIC, in_time, until};

#[tokio::test]
async fn topic_commands_create_alter_move_and_delete() {
    let site = Site::start(3).await;
    site.run("topic create orders --partitions 2 --replication-factor 1 --config retention.ms=5000000")
        .await
        .succeeds();
    site.run("topic create orders").await.fails_with("TOPIC_ALREADY_EXISTS");
    assert_eq!(site.json("topic create orders --if-not-exists").await["created"], false);
    site.run("wait leader orders").await.succeeds();
    assert_eq!(site.run("topic list").await.succeeds(), "orders\n");
    site.write(1, 0..4).await;

    let altered =
        site.run("topic alter orders --partitions 3 --replication-factor 3 --delete-config retention.ms").await;
    assert!(altered.errors.contains("keys will map") && altered.errors.contains("3 of 3 partitions"), "{altered:?}");
    altered.succeeds();
    site.run("topic alter orders --replication-factor 4").await.fails_with("more than the 3 live brokers");
    site.run("topic reassign orders/1 --to 3,2 --allow-fewer-replicas").await.succeeds();
    site.run("topic elect").await.succeeds();
    site.run("wait leader orders/1 --is 3").await.succeeds();
    let topic = &site.json("topic describe orders").await[0];
    let moved = &topic["partitions"][1];
    assert_eq!((&topic["settings"], &moved["replicas"], &moved["end_offset"]), (&json!({}), &json!([3, 2]), &json!(4)));
    assert_eq!(topic["partitions"][2]["isr"].as_array().unwrap().len(), 3);

    site.run("topic delete orders").await.succeeds();
    site.run("topic delete orders --if-exists").await.succeeds();
    site.run("topic describe orders").await.fails_with("topic orders: no such topic");
}

#[tokio::test]
async fn health_filters_and_waits_follow_a_broker_down_and_up() {
    let site = Site::with_topic(&[&[1, 2, 3][..]; 4], &[("min.insync.replicas", "2")]).await;
    for (partition, replicas) in [(1, "1,3"), (2, "3"), (3, "2")] {
        site.run(&format!("topic reassign orders/{partition} --to {replicas} --allow-fewer-replicas")).await.succeeds();
    }
    site.run("wait healthy --brokers 3").await.succeeds();
    assert_eq!(site.run("cluster health").await.succeeds(), "healthy\n");

    site.cluster.stop(3).await.unwrap();
    site.run("wait isr orders/0 --size 2").await.succeeds();
    for (filter, expected) in [("under-replicated", &[0, 1, 2][..]), ("under-min-isr", &[1, 2]), ("offline", &[2])] {
        let topics = site.json(&format!("topic describe --{filter}")).await;
        let found: Vec<_> = topics[0]["partitions"].as_array().unwrap().iter().map(|each| &each["partition"]).collect();
        assert_eq!(json!(found), json!(expected), "{filter}");
    }
    assert!(site.run("cluster health").await.fails_with("").contains("1 partition offline: orders/2"));
    // It left the ISRs before it ended. It is fenced only when it has had a moment to reconnect.
    until("the broker to show as down", async || {
        let state = site.json("cluster status").await["brokers"][2]["state"].take();
        assert!(state == "down" || state == "unreachable", "{state}");
        state == "down"
    })
    .await;
    let explanation = site.run("wait leader orders/2 --timeout 2s").await.fails_with("orders/2 has no leader");
    assert!(explanation.contains("orders/2") && explanation.contains("offline"), "{explanation}");
    site.pipe("x\n", "produce orders/1 --timeout 2s").await.fails_with("1 of 1 records were not acknowledged; 0 of");

    site.cluster.start(3).await.unwrap();
    site.run("wait healthy").await.succeeds();
}

#[tokio::test]
async fn lines_go_in_and_come_out_from_where_was_asked() {
    let site = Site::start(1).await;
    assert_eq!(site.pipe("a:1\n:\nb:2:3", "produce lines --key-separator :").await.succeeds(), "");
    site.pipe("c:4\nno key\nd:5\n", "produce lines --key-separator :").await.fails_with("line 2: it has no key");
    for (options, expected) in [
        ("--from-beginning", "1\n\n2:3\n4\n"),
        ("--since 1h --key-separator =", "a=1\n=\nb=2:3\nc=4\n"),
        ("--offset 2", "2:3\n4\n"),
        ("--offset -1", "4\n"),
        ("--from-beginning -n 1", "1\n"),
        ("--since 2999-01-01T00:00:00Z", ""),
    ] {
        assert_eq!(site.run(&format!("consume lines --exit {options}")).await.succeeds(), expected, "{options}");
    }
    site.run("consume missing").await.fails_with("topic missing: no such topic");
}

#[tokio::test]
async fn json_output_can_be_produced_again_with_binary_data_and_nulls() {
    let site = Site::with_topic(&[&[1]], &[]).await;
    let producer = Producer::builder(&site.bootstrap).build().unwrap();
    let binary = Record::new(TOPIC).key(b"\xff\n").value("two\nlines").raw_header(b"\xfe", None).header("h", b"\x80");
    producer.send(binary).await.unwrap();
    producer.send(Record::new(TOPIC).key("")).await.unwrap().await.unwrap();

    let original = site.run("consume orders --from-beginning --exit --json").await.succeeds();
    assert!(
        original.contains(r#""key":{"base64":"/wo="}"#) && original.contains(r#""key":"","value":null"#),
        "{original}"
    );
    assert!(site.pipe(&original, "produce copy --json").await.succeeds().contains(r#""acknowledged":2"#));
    let copy = site.run("consume copy --from-beginning --exit --json").await.succeeds();
    assert_eq!(copy.replace(r#""topic":"copy""#, r#""topic":"orders""#), original);
    site.pipe("{\"price\":3}\n", "produce copy --json").await.fails_with("line 1: it is not a record");
}

#[tokio::test]
async fn a_group_commits_only_what_was_printed_and_can_be_reset() {
    let site = Site::with_topic(&[&[1]], &[]).await;
    site.write(0, 0..5).await;
    assert_eq!(site.run("consume orders --group g --from-beginning -n 2").await.succeeds(), "0\n1\n");
    assert_eq!(site.json("group describe g").await["lag"], 3);
    assert_eq!(site.run("consume orders --group g --from-beginning --exit").await.succeeds(), "2\n3\n4\n");
    site.run("group reset g --shift-by -1").await.succeeds();
    assert_eq!(site.json("group reset g --to-earliest --dry-run").await[0]["to"], 0);

    let mut child = spawn(&site.bootstrap, "consume orders --group g");
    let mut output = BufReader::new(child.stdout.take().unwrap()).lines();
    assert_eq!(in_time("a line", output.next_line()).await.unwrap().unwrap(), "4");
    site.run("group reset g --to-latest").await.fails_with("the group still has members");
    drop(output);
    site.write(0, 5..8).await;
    let ended = finish(child).await;
    assert_eq!((ended.code, &*ended.errors), (Some(0), ""));
    assert_eq!(site.committed("g").await, [Some(5)]);

    assert_eq!(site.json("group list").await[0]["state"], "Empty");
    site.run("group delete g").await.succeeds();
    site.run("group describe g").await.fails_with("no such group");
}

#[tokio::test]
async fn perf_counts_what_it_moves_and_advises_on_partitions() {
    let site = Site::with_topic(&[&[1], &[1]], &[]).await;
    let written = site.json("perf produce orders --records 2000 --record-size 10").await;
    site.run("perf produce orders --records 20 --record-size 10 --rate 200 -X acks=1").await.succeeds();
    let read = site.json("perf consume orders --producer-rate 1000000000").await;
    assert_eq!((&written["bytes"], &read["records"], &read["bytes"]), (&json!(20_000), &json!(2020), &json!(20_200)));
    let needed = read["partitions_needed"].as_f64().unwrap();
    assert!(needed > 1.0 && needed * read["records_per_second"].as_f64().unwrap() > 1e9, "{read}");
}

#[tokio::test]
async fn an_unreachable_cluster_is_named_with_the_likely_cause() {
    // Bound but not listening, so that no other test can take the port.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    for line in ["topic list", "produce t", "consume t", "group list", "cluster health", "perf produce t"] {
        let ended = finish(spawn(&address, &format!("{line} --timeout 1h"))).await;
        assert!(ended.errors.contains("Nothing listens there"), "{ended:?}");
        ended.fails_with(&format!("cannot connect to {address}"));
    }
}

#[tokio::test]
async fn completions_know_the_commands() {
    assert!(finish(spawn("", "completions bash")).await.succeeds().contains("--replication-factor"));
}
