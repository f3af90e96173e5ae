//! What the two group protocols share, and what only `group.protocol=consumer` has.

use highwater_client::admin::NewTopic;
use highwater_client::consumer::{Assignor, ConsumeError, GroupProtocol};
use highwater_client::{Consumer, ErrorCode, TopicPartition};
use highwater_lab::{ApiKey, RequestRule, ResponseError};
use serde_json::json;

use crate::command_line::{finish, spawn};
use crate::groups::{Diary, await_shares};
use crate::support::{DEADLINE, MOMENT, PROTOCOLS, Site, TOPIC, in_time, initialized, partition, take, until};

const HEARTBEAT: ApiKey = ApiKey::ConsumerGroupHeartbeat;

fn subscribed(site: &Site, group: &str) -> (Consumer, Diary) {
    let mut consumer = site.member(group, GroupProtocol::Consumer).auto_commit(false).build().unwrap();
    let diary = Diary::default();
    consumer.subscribe_with([TOPIC], diary.clone()).unwrap();
    (consumer, diary)
}

async fn refusal(consumer: &mut Consumer) -> Option<ErrorCode> {
    match consumer.poll(DEADLINE).await {
        Err(ConsumeError::Cluster(error)) => error.code(),
        polled => panic!("{polled:?}"),
    }
}

#[tokio::test]
async fn a_static_member_gets_its_partitions_back_and_the_other_is_not_disturbed() {
    let site = Site::with_topic(&[&[1][..]; 4], &[]).await;
    for protocol in PROTOCOLS {
        let group = format!("{protocol:?}");
        let start = |instance: &str, diary: Diary| {
            let mut consumer = site.member(&group, protocol).group_instance_id(instance).build().unwrap();
            consumer.subscribe_with([TOPIC], diary).unwrap();
            consumer
        };
        let diary = Diary::default();
        let mut first = start("one", Diary::default());
        let mut other = start("two", diary.clone());
        await_shares(&mut [&mut first, &mut other], 2).await;
        let before = (first.assignment(), diary.entries(), other.group_metadata().unwrap());
        first.close().await.unwrap();
        let mut restarted = start("one", Diary::default());
        await_shares(&mut [&mut restarted, &mut other], 2).await;
        assert_eq!((restarted.assignment(), diary.entries(), other.group_metadata().unwrap()), before);
        let members = site.admin.describe_group_members(&group).await.unwrap().members;
        assert!(members.iter().any(|member| member.instance_id.as_deref() == Some("one")));

        // A classic group takes the newcomer in its place, and the other kind turns it away.
        let mut rival = start("one", Diary::default());
        if protocol == GroupProtocol::Consumer {
            assert_eq!(refusal(&mut rival).await, Some(ErrorCode::UNRELEASED_INSTANCE_ID));
            restarted.close().await.unwrap();
            until("the rival's turn", async || rival.poll(MOMENT).await.is_ok() && rival.assignment() == before.0)
                .await;
        } else {
            await_shares(&mut [&mut rival], 2).await;
            for _ in 0..2 {
                assert_eq!(refusal(&mut restarted).await, Some(ErrorCode::FENCED_INSTANCE_ID));
            }
            assert_eq!((restarted.assignment(), rival.assignment()), (Vec::new(), before.0));
        }
    }
}

#[tokio::test]
async fn a_pattern_matches_whole_names_and_follows_new_topics() {
    let site = Site::with_topic(&[&[1]], &[]).await;
    let create = async |name: &str| site.admin.create_topic(&NewTopic::new(name).partitions(1)).await.unwrap();
    for (protocol, prefix) in PROTOCOLS.into_iter().zip(["shop", "bank"]) {
        create(&format!("{prefix}.orders")).await;
        create(&format!("{prefix}.orders.old")).await;
        let mut consumer = site.member(prefix, protocol).set("metadata.max.age.ms", "200").unwrap().build().unwrap();
        consumer.subscribe_pattern(&format!(r"{prefix}\.[a-z]+")).unwrap();
        await_shares(&mut [&mut consumer], 1).await;
        create(&format!("{prefix}.cards")).await;
        await_shares(&mut [&mut consumer], 2).await;
        let expected = ["cards", "orders"].map(|name| TopicPartition::new(format!("{prefix}.{name}"), 0));
        assert_eq!(consumer.assignment(), expected);
        site.admin.delete_topic(expected[0].topic()).await.unwrap();
        await_shares(&mut [&mut consumer], 1).await;
        assert!(site.admin.describe_topic(expected[0].topic()).await.is_err());
        consumer.subscribe([TOPIC]).unwrap();
        until("the named topic alone", async || {
            consumer.poll(MOMENT).await.unwrap();
            consumer.assignment() == [partition(0)]
        })
        .await;

        let result = consumer.subscribe_pattern("shop(");
        if protocol == GroupProtocol::Classic {
            assert!(matches!(result, Err(ConsumeError::InvalidPattern { .. })));
        } else {
            assert_eq!(refusal(&mut consumer).await, Some(ErrorCode::INVALID_REGULAR_EXPRESSION));
        }
    }
}

#[tokio::test]
async fn a_group_changes_its_type_as_members_of_the_other_protocol_come_and_go() {
    let site = Site::with_topic(&[&[1], &[1]], &[]).await;
    for assignor in [Assignor::Range, Assignor::CooperativeSticky] {
        let group = format!("{assignor:?}");
        let group_type = async || site.admin.describe_group(&group).await.unwrap().group_type;
        let mut classic = site.member(&group, GroupProtocol::Classic).assignors([assignor]).build().unwrap();
        classic.subscribe([TOPIC]).unwrap();
        await_shares(&mut [&mut classic], 2).await;
        assert_eq!(group_type().await, "classic");
        let (mut modern, _) = subscribed(&site, &group);
        await_shares(&mut [&mut classic, &mut modern], 1).await;
        assert_eq!(group_type().await, "consumer");
        for member in [&classic, &modern] {
            member.commit_offsets([(member.assignment().remove(0), 0)]).await.unwrap();
        }
        modern.close().await.unwrap();
        await_shares(&mut [&mut classic], 2).await;
        assert_eq!((group_type().await.as_str(), site.committed(&group).await), ("classic", vec![Some(0); 2]));
    }
}

#[tokio::test]
async fn lost_heartbeats_and_a_stale_epoch_cost_nothing_and_fencing_loses_the_partitions() {
    let site = Site::with_topic(&[&[1], &[1]], &[]).await;
    site.write(0, 0..2).await;
    let (mut first, diary) = subscribed(&site, "g");
    take(&mut first, 2).await;
    let stale = site.cluster.arm(RequestRule::fail(ApiKey::OffsetCommit, ResponseError::StaleMemberEpoch).count(2));
    first.commit_sync().await.unwrap();
    assert_eq!(stale.times_fired(), 2);

    let lost = site.cluster.arm(RequestRule::lose_reply(HEARTBEAT).count(6));
    let (mut second, _) = subscribed(&site, "g");
    assert_eq!(await_shares(&mut [&mut first, &mut second], 1).await, [0; 0]);
    assert!(lost.times_fired() > 1);
    second.close().await.unwrap();
    await_shares(&mut [&mut first], 2).await;
    assert_eq!(diary.entries(), [("assigned", 2), ("revoked", 1), ("assigned", 1)]);

    site.cluster.arm(RequestRule::fail(HEARTBEAT, ResponseError::FencedMemberEpoch));
    until("the member to join again", async || {
        first.poll(MOMENT).await.unwrap().is_empty() && diary.entries().len() == 5
    })
    .await;
    assert_eq!(diary.entries()[3..], [("lost", 2), ("assigned", 2)]);
}

#[tokio::test]
async fn a_topic_that_is_created_again_is_read_from_its_start() {
    let site = Site::with_topic(&[&[1]], &[]).await;
    site.write(0, 0..3).await;
    let builder = site.member("g", GroupProtocol::Consumer).set("allow.auto.create.topics", "false").unwrap();
    let mut consumer = builder.build().unwrap();
    consumer.subscribe([TOPIC]).unwrap();
    take(&mut consumer, 3).await;
    // A paused partition is not fetched, so only the coordinator can tell the consumer.
    consumer.pause(&[partition(0)]).unwrap();
    site.admin.delete_topic(TOPIC).await.unwrap();
    site.admin.create_topic(&NewTopic::new(TOPIC).partitions(1)).await.unwrap();
    site.write(0, 10..15).await;
    assert_eq!(take(&mut consumer, 5).await, [10, 11, 12, 13, 14]);
}

#[tokio::test]
async fn a_topic_that_is_created_again_is_neither_read_nor_committed_until_it_is_assigned() {
    let site = Site::with_topic(&[&[1]], &[]).await;
    site.write(0, 0..3).await;
    let builder = site.member("g", GroupProtocol::Consumer).set("allow.auto.create.topics", "false").unwrap();
    let mut consumer = builder.auto_commit(false).build().unwrap();
    consumer.subscribe([TOPIC]).unwrap();
    take(&mut consumer, 3).await;
    let cut_off = site.cluster.arm(RequestRule::fail(HEARTBEAT, ResponseError::CoordinatorLoadInProgress).always());
    until("a heartbeat to fail", async || cut_off.times_fired() > 0).await;
    site.admin.delete_topic(TOPIC).await.unwrap();
    site.admin.create_topic(&NewTopic::new(TOPIC).partitions(1)).await.unwrap();
    site.write(0, 10..15).await;
    until("the consumer to see the new topic", async || {
        assert!(consumer.poll(MOMENT).await.unwrap().is_empty());
        consumer.positions().is_empty()
    })
    .await;
    assert!(consumer.poll(MOMENT * 10).await.unwrap().is_empty());
    assert!(matches!(consumer.commit_offsets([(partition(0), 3)]).await, Err(ConsumeError::NotAssigned(_))));
    cut_off.disarm();
    assert_eq!(take(&mut consumer, 5).await, [10, 11, 12, 13, 14]);
}

#[tokio::test]
async fn a_transaction_takes_a_members_offsets_until_it_has_lost_the_partition() {
    let site = Site::with_topic(&[&[1]], &[]).await;
    site.write(0, 0..3).await;
    let producer = initialized(site.transactional("copier")).await;
    let (mut consumer, _) = subscribed(&site, "g");
    take(&mut consumer, 2).await;
    let metadata = consumer.group_metadata().unwrap();
    // A second member gets nothing, and raises the epoch.
    let (mut idle, _) = subscribed(&site, "g");
    idle.poll(MOMENT).await.unwrap();
    until("a new epoch", async || consumer.group_metadata().unwrap() != metadata).await;
    producer.begin_transaction().unwrap();
    producer.send_offsets_to_transaction(consumer.positions(), &metadata).await.unwrap();
    producer.commit_transaction().await.unwrap();
    assert_eq!(consumer.committed(&[partition(0)]).await.unwrap(), [(partition(0), 2)].into());

    consumer.close().await.unwrap();
    producer.begin_transaction().unwrap();
    let error = producer.send_offsets_to_transaction([(partition(0), 3)], &metadata).await.unwrap_err();
    assert_eq!(error.code(), Some(ErrorCode::UNKNOWN_MEMBER_ID));
    producer.abort_transaction().await.unwrap();
    assert_eq!(take(&mut idle, 1).await, [2]);
}

#[tokio::test]
async fn a_cluster_without_the_protocol_says_what_to_set_instead() {
    let site = Site::start_with(1, |cluster| cluster.setting("group.coordinator.rebalance.protocols", "classic")).await;
    site.admin.create_topic(&NewTopic::new(TOPIC)).await.unwrap();
    let polled = subscribed(&site, "g").0.poll(DEADLINE).await;
    assert!(matches!(polled, Err(ConsumeError::GroupProtocolUnsupported { .. })), "{polled:?}");
    site.run("consume orders -g g --group-protocol consumer").await.fails_with("use group.protocol=classic");
    site.write(0, 0..1).await;
    assert_eq!(site.run("consume orders -g g --from-beginning --exit").await.succeeds(), "0\n");
    assert_eq!(site.json("group describe g").await["type"], "classic");
}

#[tokio::test]
async fn the_commands_list_describe_reset_and_delete_a_group_of_the_new_type() {
    let site = Site::with_topic(&[&[1]], &[]).await;
    site.write(0, 0..5).await;
    let consume = "consume orders -g new --group-protocol consumer --from-beginning";
    site.run(&format!("{consume} -X group.remote.assignor=nonesuch")).await.fails_with("UNSUPPORTED_ASSIGNOR");
    assert_eq!(site.run(&format!("{consume} -n 2")).await.succeeds(), "0\n1\n");
    assert_eq!(site.run("consume orders -g old --from-beginning -n 4").await.succeeds(), "0\n1\n2\n3\n");
    let row =
        |group, kind, lag| json!({ "group": group, "state": "Empty", "coordinator": 1, "type": kind, "lag": lag });
    assert_eq!(site.json("group list").await, json!([row("new", "consumer", 3), row("old", "classic", 1)]));
    let sample = "highwater_group_lag_records{group=\"new\",topic=\"orders\"} 3\n";
    until("the metric to agree", async || site.scrape(1).await.contains(sample)).await;

    let mut member = site.member("new", GroupProtocol::Consumer).remote_assignor("range").build().unwrap();
    member.subscribe([TOPIC]).unwrap();
    assert_eq!(take(&mut member, 1).await, [2]);
    let described = site.json("group describe new").await;
    assert_eq!([&described["type"], &described["state"], &described["assignor"]], ["consumer", "Stable", "range"]);
    let ours = &described["members"][0];
    assert_eq!([&ours["partitions"], &ours["target"]], [&json!(["orders/0"]); 2]);
    assert_eq!(
        (&ours["epoch"], ours["id"].as_str()),
        (&described["epoch"], member.group_metadata().unwrap().member_id())
    );
    site.run("group reset new --to-earliest").await.fails_with("the group still has members");
    site.run("group delete new").await.fails_with("the group still has members");
    member.close().await.unwrap();
    site.run("group reset new --shift-by 1").await.succeeds();
    assert_eq!(site.run(&format!("{consume} --exit")).await.succeeds(), "4\n");
    site.run("group delete new").await.succeeds();
    site.run("group describe new").await.fails_with("no such group");
}

#[tokio::test]
async fn consume_with_exit_waits_for_the_partition_that_another_member_is_giving_up() {
    let site = Site::with_topic(&[&[1], &[1]], &[]).await;
    let (mut slow, _) = subscribed(&site, "g");
    await_shares(&mut [&mut slow], 2).await;
    slow.pause(&slow.assignment()).unwrap();
    site.write(0, 7..8).await;
    site.write(1, 7..8).await;
    let child = spawn(&site.bootstrap, "consume orders -g g --group-protocol consumer --from-beginning --exit");
    until("both members", async || site.admin.describe_group_members("g").await.unwrap().members.len() == 2).await;
    await_shares(&mut [&mut slow], 1).await;
    assert_eq!(in_time("the command", finish(child)).await.succeeds(), "7\n");
}
