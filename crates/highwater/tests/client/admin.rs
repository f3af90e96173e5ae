//! The admin calls.

use highwater_client::admin::{Election, NewTopic, Resource, SettingChange, SettingSource};
use highwater_client::{Admin, Error, ErrorCode, OffsetSpec};

use crate::support::{Site, TOPIC, partition, take, until};

fn code<T: std::fmt::Debug>(result: Result<T, Error>) -> ErrorCode {
    result.unwrap_err().code().unwrap()
}

#[tokio::test]
async fn topics_are_created_grown_configured_and_deleted() {
    let site = Site::start(2).await;
    let admin = &site.admin;
    let brokers = admin.describe_cluster().await.unwrap().brokers;
    assert_eq!(brokers.iter().map(|broker| broker.address.clone()).collect::<Vec<_>>().join(","), site.bootstrap);
    assert_eq!(admin.describe_quorum().await.unwrap().leader, Some(101));

    let topic = NewTopic::new(TOPIC).partitions(2).replication_factor(2).setting("retention.ms", "-1");
    admin.create_topic(&topic).await.unwrap();
    assert_eq!(code(admin.create_topic(&topic).await), ErrorCode::TOPIC_ALREADY_EXISTS);
    assert_eq!(
        code(admin.create_topic(&NewTopic::new("x").replication_factor(3)).await),
        ErrorCode::INVALID_REPLICATION_FACTOR
    );
    admin.grow_topic(TOPIC, 3).await.unwrap();
    assert_eq!(code(admin.grow_topic(TOPIC, 1).await), ErrorCode::INVALID_PARTITIONS);
    let listed = admin.list_topics().await.unwrap();
    assert_eq!((listed.len(), listed[0].partitions.len(), listed[0].partitions[2].replicas.len()), (1, 3, 2));

    let resource = Resource::Topic(TOPIC.to_owned());
    let changes = [SettingChange::set("segment.ms", "60000"), SettingChange::reset("retention.ms")];
    admin.alter_settings(&resource, &changes).await.unwrap();
    let mut overrides = admin.settings(&resource).await.unwrap();
    overrides.retain(|setting| setting.source == SettingSource::Topic);
    assert_eq!((overrides.len(), &*overrides[0].name, overrides[0].value.as_deref()), (1, "segment.ms", Some("60000")));
    assert_eq!(
        code(admin.alter_settings(&resource, &[SettingChange::set("segment.ms", "x")]).await),
        ErrorCode::INVALID_CONFIG
    );
    let own = admin.settings(&Resource::Broker(2)).await.unwrap();
    assert_eq!(own.iter().find(|setting| setting.name == "node.id").unwrap().value.as_deref(), Some("2"));

    admin.delete_topic(TOPIC).await.unwrap();
    assert_eq!(code(admin.describe_topic(TOPIC).await), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
}

#[tokio::test]
async fn a_group_shows_its_lag_and_can_be_reset_and_deleted_only_when_empty() {
    let site = Site::with_topic(&[&[1]], &[]).await;
    let admin = &site.admin;
    site.write(0, 0..10).await;
    let mut member = site.consumer().group("billing").client_id("clerk").auto_commit(false).build().unwrap();
    member.subscribe([TOPIC]).unwrap();
    take(&mut member, 4).await;
    member.commit_sync().await.unwrap();

    assert_eq!(admin.list_groups().await.unwrap()[0].id, "billing");
    let group = admin.describe_group("billing").await.unwrap();
    assert_eq!((&*group.state, group.assignor.as_deref(), group.offsets[0].lag()), ("Stable", Some("range"), Some(6)));
    assert_eq!((&*group.members[0].client_id, &group.members[0].partitions[..]), ("clerk", &[partition(0)][..]));
    let offsets = [(partition(0), 9)].into();
    assert_eq!(code(admin.set_group_offsets("billing", &offsets).await), ErrorCode::NON_EMPTY_GROUP);
    assert_eq!(code(admin.delete_group("billing").await), ErrorCode::NON_EMPTY_GROUP);

    member.close().await.unwrap();
    admin.set_group_offsets("billing", &offsets).await.unwrap();
    assert_eq!(site.committed("billing").await, [Some(9)]);
    admin.delete_group("billing").await.unwrap();
    assert_eq!(code(admin.describe_group("billing").await), ErrorCode::GROUP_ID_NOT_FOUND);
}

#[tokio::test]
async fn replicas_are_moved_and_a_stuck_move_is_listed_and_cancelled() {
    let site = Site::with_topic(&[&[1], &[3]], &[]).await;
    let admin = &site.admin;
    site.write(0, 0..3).await;
    admin.reassign(&[(partition(0), vec![2, 1])]).await.unwrap()[&partition(0)].clone().unwrap();
    until("the move to end", async || admin.list_reassignments().await.unwrap().is_empty()).await;
    admin.elect_leaders(Election::Preferred, &[partition(0)]).await.unwrap()[&partition(0)].clone().unwrap();
    site.await_partition(0, |partition| partition.leader == Some(2)).await;

    site.cluster.stop(3).await.unwrap();
    site.await_partition(1, |partition| partition.leader.is_none()).await;
    let mut ends = admin.list_offsets(&[partition(0), partition(1)], OffsetSpec::Latest).await.into_values();
    assert_eq!((ends.next().unwrap().unwrap(), code(ends.next().unwrap())), (3, ErrorCode::LEADER_NOT_AVAILABLE));
    admin.reassign(&[(partition(1), vec![1])]).await.unwrap()[&partition(1)].clone().unwrap();
    until("the move to show", async || !admin.list_reassignments().await.unwrap().is_empty()).await;
    let stuck = admin.list_reassignments().await.unwrap().remove(0);
    assert_eq!((stuck.partition, stuck.adding, stuck.removing), (partition(1), vec![1], vec![3]));
    site.cluster.start(3).await.unwrap();
    site.await_partition(1, |partition| partition.replicas == [1]).await;

    site.cluster.stop(3).await.unwrap();
    admin.reassign(&[(partition(0), vec![2, 3])]).await.unwrap()[&partition(0)].clone().unwrap();
    admin.cancel_reassignments(&[partition(0)]).await.unwrap()[&partition(0)].clone().unwrap();
    site.await_partition(0, |partition| partition.replicas == [2, 1]).await;
}

#[tokio::test]
async fn a_server_that_speaks_another_protocol_is_named_at_once() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let admin = Admin::builder(&address).build().unwrap();
    let serve = async {
        let (mut stream, _) = listener.accept().await.unwrap();
        tokio::io::AsyncWriteExt::write_all(&mut stream, b"HTTP/1.1 400 Bad Request\r\n\r\n").await.unwrap();
        stream
    };
    let (result, _stream) = tokio::join!(admin.describe_cluster(), serve);
    let message = result.unwrap_err().to_string();
    assert!(message.starts_with(&format!("cannot connect to {address}: the answer is not in the Kafka")), "{message}");
}
