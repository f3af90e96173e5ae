use std::collections::BTreeSet;
use std::time::Duration;

use super::*;
use crate::{MetadataImage, NodeId};

fn overrides(pairs: &[(&str, &str)]) -> ConfigMap {
    pairs.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect()
}

fn refusal(target: Target, name: &str, value: &str) -> String {
    target.validate(&overrides(&[(name, value)])).unwrap_err().to_string()
}

#[test]
fn every_default_is_allowed_and_has_the_type_of_its_key() {
    keys::read_each(&Settings::default());
    for row in keys::ALL {
        if let Some(default) = row.default {
            assert_eq!(row.normalize(row.name, default).as_deref(), Ok(default));
        }
        for (synonym, _) in row.synonyms {
            Setting::of_node(synonym).unwrap();
        }
    }
    assert_eq!(keys::ALL.iter().map(|row| row.name).collect::<BTreeSet<_>>().len(), keys::ALL.len());
}

#[test]
fn what_describe_configs_shows_for_a_topic_can_be_sent_back() {
    let described = describe_topic(&ConfigMap::new(), BrokerLayers::of_node(&Settings::default()));
    assert_eq!(described.len(), 36, "Kafka 3.9 has this many topic settings");
    let all = described.into_iter().map(|found| (found.name.to_owned(), found.value.unwrap())).collect();
    let stored = Target::Topic.validate(&all).unwrap();
    assert_eq!(TopicSettings::resolve(&stored, &ConfigMap::new(), &Settings::default()), TopicSettings::default());
}

#[test]
fn a_topic_beats_the_broker_which_beats_the_cluster_which_beats_the_node() {
    let node = Settings::new([("log.retention.hours", "2")]).unwrap();
    let none = ConfigMap::new();
    let cluster = overrides(&[("log.retention.ms", "7")]);
    let topic = overrides(&[("retention.ms", "-1")]);
    assert_eq!(TopicSettings::resolve(&none, &none, &node).retention, Some(Duration::from_secs(7200)));
    assert_eq!(TopicSettings::resolve(&none, &cluster, &node).retention, Some(Duration::from_millis(7)));
    assert_eq!(TopicSettings::resolve(&topic, &cluster, &node).retention, None);

    let broker = overrides(&[("log.retention.ms", "8")]);
    let image = MetadataImage {
        defaults: cluster.into(),
        broker_settings: BTreeMap::from([(NodeId(1), broker)]).into(),
        ..MetadataImage::default()
    };
    let retention = |id| image.settings_of(NodeId(id), &node).get(keys::LOG_RETENTION_MS);
    assert_eq!([retention(1), retention(2)], [8, 7].map(|millis| Some(Duration::from_millis(millis))));

    let described = describe_topic(&topic, image.layers_of(NodeId(1), &node));
    let retention = described.iter().find(|found| found.name == "retention.ms").unwrap();
    let chain: Vec<_> = retention.synonyms.iter().map(|synonym| (synonym.name, synonym.source)).collect();
    let expected = [
        ("retention.ms", Source::Topic),
        ("log.retention.ms", Source::Broker),
        ("log.retention.ms", Source::ClusterDefault),
        ("log.retention.hours", Source::Node),
        ("log.retention.ms", Source::Default),
    ];
    assert_eq!((retention.value.as_deref(), &chain[..]), (Some("-1"), &expected[..]));
}

#[test]
fn the_finer_unit_wins_and_a_negative_retention_is_for_ever() {
    let retention = |pairs: &[(&str, &str)]| Settings::new(overrides(pairs)).unwrap().get(keys::LOG_RETENTION_MS);
    let both = [("log.retention.minutes", "1"), ("log.retention.hours", "1")];
    assert_eq!(retention(&both), Some(Duration::from_secs(60)));
    assert_eq!(retention(&[("log.retention.hours", "-3")]), None);
}

#[test]
fn a_refusal_names_the_setting_and_what_is_allowed() {
    assert_eq!(
        refusal(Target::Topic, "segment.ms", "soon"),
        r#"segment.ms cannot be "soon"; use a whole number from 1"#
    );
    assert!(refusal(Target::Topic, "retention.msec", "1").ends_with("did you mean retention.ms?"));
    assert!(refusal(Target::Topic, "log.retention.ms", "1").ends_with("did you mean retention.ms?"));
    assert!(refusal(Target::Topic, "cleanup.policy", "compact,shred").contains("any of compact, delete"));
    assert!(refusal(Target::Topic, "min.cleanable.dirty.ratio", "NaN").contains("from 0 to 1"));
    assert!(refusal(Target::Topic, "remote.storage.enable", "true").contains("no tiered storage"));
    assert!(refusal(Target::Cluster, "node.id", "2").contains("cannot change while the cluster runs"));
    assert!(refusal(Target::Cluster, "log.retention.hours", "2").ends_with("set log.retention.ms instead"));
    assert!(refusal(Target::Broker, "max.connections.per.ip", "0").contains("can still connect"));
    let lags = overrides(&[("min.compaction.lag.ms", "2"), ("max.compaction.lag.ms", "1")]);
    assert!(matches!(Target::Topic.validate(&lags), Err(SettingError::Order { .. })));
    let below_the_default_least = Settings::new([("group.max.session.timeout.ms", "180")]);
    assert!(matches!(below_the_default_least, Err(SettingError::Order { .. })));
}

#[test]
fn a_list_is_edited_from_its_default() {
    let edit = |current: &ConfigMap, name: &str, edit| Target::Topic.edit(current, &[(name.to_owned(), edit)]);
    let both = edit(&ConfigMap::new(), "cleanup.policy", Edit::Append("compact, delete".into())).unwrap();
    assert_eq!(both["cleanup.policy"], "delete,compact");
    assert_eq!(edit(&both, "cleanup.policy", Edit::Subtract("delete".into())).unwrap()["cleanup.policy"], "compact");
    assert_eq!(edit(&both, "cleanup.policy", Edit::Delete), Ok(ConfigMap::new()));
    assert_eq!(edit(&both, "retention.ms", Edit::Append("1".into())), Err(SettingError::NotAList("retention.ms")));
}

#[test]
fn the_controller_gets_only_what_it_acts_on_and_is_set() {
    let node = Settings::new([("min.insync.replicas", " 2"), ("fetch.max.bytes", "2048")]).unwrap();
    assert_eq!(node.for_controller(), overrides(&[("min.insync.replicas", "2")]));
    assert_eq!(Settings::default().with(&node.for_controller()).get(keys::MIN_INSYNC_REPLICAS), 2);
}

#[test]
fn a_secret_is_never_shown() {
    let node = Settings::new([("sasl.jaas.config", "hunter2")]).unwrap();
    assert!(!format!("{node:?} {:?}", describe_broker(BrokerLayers::of_node(&node))).contains("hunter2"));
}

#[test]
fn one_broker_cannot_differ_in_what_the_controller_or_an_acknowledgement_rests_on() {
    let of_controller = keys::ALL.iter().copied().filter(|row| row.for_controller && row.scope == Scope::Cluster);
    for row in of_controller.chain([keys::LOG_CLEANUP_POLICY.row, keys::LOG_FLUSH_INTERVAL_MESSAGES.row]) {
        let given = overrides(&[(row.name, row.default.unwrap())]);
        assert_eq!(Target::Broker.validate(&given), Err(SettingError::ClusterOnly(row.name)));
        assert_eq!(Target::Cluster.validate(&given), Ok(given));
    }
}

#[test]
fn a_group_stays_within_the_limits_of_its_coordinator() {
    const SESSION: &str = "consumer.session.timeout.ms";
    const HEARTBEAT: &str = "consumer.heartbeat.interval.ms";
    let node = Settings::new([("group.consumer.min.session.timeout.ms", "6000")]).unwrap();
    let limits = GroupTimingLimits::new(&node);
    let seconds = |pairs: &[(&str, &str)]| {
        let timing = limits.resolve(Some(&overrides(pairs)));
        (timing.session_timeout.as_secs(), timing.heartbeat_interval.as_secs())
    };
    assert_eq!(limits.check(&overrides(&[(SESSION, "7000")])), Ok(()));
    assert_eq!(seconds(&[(SESSION, "7000")]), (7, 5));

    assert!(limits.check(&overrides(&[(SESSION, "1000")])).unwrap_err().to_string().contains("from 6000 to 60000"));
    assert_eq!(seconds(&[(SESSION, "1000")]), (6, 5));

    let crossed = [(SESSION, "7000"), (HEARTBEAT, "7000")];
    assert!(limits.check(&overrides(&crossed)).unwrap_err().to_string().contains("more than the heartbeat interval"));
    assert_eq!(seconds(&crossed), (45, 5));
}
