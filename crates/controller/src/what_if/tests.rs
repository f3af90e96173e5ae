//! Forecasts for one partition, `t/0`, in a cluster of four brokers and three controllers.

use std::collections::BTreeSet;
use std::sync::Arc;

use highwater_metadata::query::what_if::NodeFault::*;
use highwater_metadata::query::what_if::{Forecast, Hypothesis, NodeFault, Situation};
use highwater_metadata::*;
use uuid::Uuid;

const TOPIC: TopicId = TopicId(Uuid::from_u128(1));

fn ids<T: FromIterator<NodeId>>(ids: &[i32]) -> T {
    ids.iter().copied().map(NodeId).collect()
}

/// The replicas are 1, 2 and 3, and the first of `isr` leads.
fn cluster(isr: &[i32], down: &[i32], settings: &[(&str, &str)]) -> Situation {
    let mut image = MetadataImage { feature_level: FeatureLevel::LATEST, ..MetadataImage::default() };
    for id in 1..=4 {
        let broker = BrokerRegistration {
            id: NodeId(id),
            epoch: BrokerEpoch(id as u64),
            incarnation: IncarnationId(Uuid::from_u128(id as u128)),
            storage: StorageId(Uuid::from_u128(id as u128)),
            profile: BrokerInfo::default(),
            state: if down.contains(&id) { BrokerState::Fenced } else { BrokerState::Active },
            cause: Cause { time: Timestamp(0), reason: Reason::Started },
            since: MetadataOffset(0),
        };
        image.brokers.insert(broker.id, Arc::new(broker));
    }
    let controller_settings: ConfigMap =
        [("min.insync.replicas", "2")].iter().chain(settings).map(|(k, v)| (k.to_string(), v.to_string())).collect();
    let partition = PartitionRegistration {
        replicas: ids(&[1, 2, 3]),
        leader: isr.first().copied().map(NodeId),
        isr: ids(isr),
        min_isr: controller_settings["min.insync.replicas"].parse().unwrap(),
        ..PartitionRegistration::default()
    };
    let topic = Topic { id: TOPIC, name: "t".into(), partitions: vec![Arc::new(partition)], ..Topic::default() };
    image.topics.insert(TOPIC, Arc::new(topic));
    Situation {
        image: Arc::new(image),
        voters: [101, 102, 103].map(|id| (NodeId(id), !down.contains(&id))).into(),
        active_controller: Some(NodeId(101)),
        controller_settings,
        ..Situation::default()
    }
}

fn with_eligible(mut situation: Situation, eligible: &[i32]) -> Situation {
    let topic = Arc::make_mut(&mut situation.image).topics.get_mut(&TOPIC).unwrap();
    Arc::make_mut(&mut Arc::make_mut(topic).partitions[0]).eligible = ids(eligible);
    situation
}

fn ask(situation: &Situation, fault: NodeFault, nodes: &[i32], cut_from: &[i32]) -> Result<Forecast, String> {
    let links = nodes.iter().flat_map(|one| cut_from.iter().map(|other| (NodeId(*one), NodeId(*other))));
    let cut_links: BTreeSet<_> = links.collect();
    super::forecast(situation, &Hypothesis { fault, nodes: ids(nodes), cut_links, topics: vec![TOPIC], limit: 9 })
}

fn line(situation: &Situation, fault: NodeFault, nodes: &[i32]) -> String {
    ask(situation, fault, nodes, &[]).unwrap().partitions.pop().map(|it| it.text).unwrap_or_default()
}

#[test]
fn each_outcome_in_a_healthy_cluster_has_its_line() {
    let healthy = cluster(&[1, 2, 3], &[], &[]);
    let failover = "broker 2 takes over from broker 1; in sync: 2, 3";
    for (fault, nodes, expected) in [
        (Kill, &[4][..], ""),
        (Kill, &[101], ""),
        (Kill, &[3], "broker 1 still leads; in sync: 1, 2"),
        (Kill, &[1], failover),
        (Wipe, &[1, 101], failover),
        (DiskFull, &[1], failover),
        (DiskHang, &[1], failover),
        (Restart, &[1], "broker 2 takes over from broker 1; in sync: 2, 3, and later 1"),
        (Stop, &[1, 101, 102], failover),
        (Kill, &[1, 2], "broker 3 takes over from broker 1; in sync: 3; refuses acks=all writes, which need 2 in sync"),
        (Kill, &[1, 2, 3], "offline, waiting for broker 1, 2 or 3"),
        (Kill, &[1, 101, 102], "offline, with no controller to elect a leader"),
        (Kill, &[3, 101, 102], "broker 1 still leads; acks=all writes time out, waiting for a failed replica"),
    ] {
        assert_eq!(line(&healthy, fault, nodes), expected, "{fault:?} {nodes:?}");
    }
}

#[test]
fn records_are_at_risk_only_if_every_complete_replica_is_hit() {
    let short = with_eligible(cluster(&[1], &[2, 3], &[]), &[2]);
    assert!(!line(&short, PowerCut, &[1, 3]).contains("lose"));
    assert!(line(&short, PowerCut, &[1, 2]).contains("could lose records that no complete replica has flushed"));
    assert!(line(&short, Wipe, &[1, 2]).contains("could lose records because"));
}

#[test]
fn a_setting_that_only_the_controller_has_counts() {
    let settings = [("min.insync.replicas", "1"), ("unclean.leader.election.enable", "true")];
    assert_eq!(
        line(&cluster(&[1], &[3], &settings), Kill, &[1]),
        "broker 2 takes over from broker 1; in sync: 2; could lose records in an unclean election"
    );
}

#[test]
fn what_the_metadata_does_not_show_is_named() {
    let unclean = cluster(&[1], &[], &[("min.insync.replicas", "1"), ("unclean.leader.election.enable", "true")]);
    let offline = with_eligible(cluster(&[], &[1, 2, 3], &[]), &[1, 2]);
    let lagging = cluster(&[1, 2], &[], &[]);
    for (situation, fault, nodes, leaders, unknown) in [
        (&unclean, Kill, &[1][..], "broker 2 or 3 takes over", "what the logs hold"),
        (&offline, Start, &[1], "either offline, or led by broker 1", "whether the last stop was clean"),
        (&offline, Resume, &[1, 2], "broker 1 or 2 leads", "which node is quickest"),
        (&lagging, Kill, &[1, 2], "either offline, or led by broker 3", "whether a replica catches up first"),
    ] {
        let text = line(situation, fault, nodes);
        assert!(text.starts_with(leaders) && text.ends_with(&format!("this depends on {unknown}")), "{text}");
    }
}

#[test]
fn a_controller_that_is_down_already_counts_against_the_quorum() {
    let keeps = |down: &[i32]| ask(&cluster(&[1, 2, 3], down, &[]), Kill, &[102], &[]).unwrap().quorum.after;
    assert_eq!([keeps(&[]), keeps(&[102]), keeps(&[103])], [true, true, false]);
}

#[test]
fn a_cut_is_foretold_unless_it_hangs_on_an_election_of_the_controllers() {
    let healthy = cluster(&[1, 2, 3], &[], &[]);
    let text = |peers| ask(&healthy, Cut, &[1], peers).unwrap().partitions.remove(0).text;
    assert_eq!(text(&[101, 102, 103]), "broker 2 takes over from broker 1; in sync: 2, 3");
    let cut_from_followers = text(&[2, 3, 4]);
    assert!(cut_from_followers.starts_with("broker 2 or 3 takes over from broker 1;"), "{cut_from_followers}");
    assert!(cut_from_followers.ends_with("this depends on which node is quickest"), "{cut_from_followers}");
    assert!(ask(&healthy, Cut, &[1], &[101]).unwrap_err().contains("only some of the controllers"));
}

#[test]
fn a_full_disk_costs_no_quorum_and_a_power_cut_no_record_that_was_flushed() {
    let mut healthy = cluster(&[1, 2, 3], &[], &[]);
    assert!(ask(&healthy, DiskFull, &[101, 102], &[]).unwrap().quorum.after);
    assert!(line(&healthy, PowerCut, &[1, 2, 3]).contains("could lose"));
    let topic = Arc::make_mut(&mut healthy.image).topics.get_mut(&TOPIC).unwrap();
    Arc::make_mut(topic).overrides = Arc::new([("flush.messages".to_owned(), "1".to_owned())].into());
    assert!(!line(&healthy, PowerCut, &[1, 2, 3]).contains("could lose"));
}
