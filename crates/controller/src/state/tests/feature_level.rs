use highwater_metadata::FeatureLevel;

use super::*;

fn restart(cluster: &mut Cluster, id: i32, feature_level: FeatureLevel) -> Reply {
    let process = RegistrationRequest { feature_level, ..cluster.process(id, Start::Clean) };
    let reply = cluster.register(process);
    cluster.beat();
    reply
}

#[test]
fn the_level_rises_when_the_last_broker_and_the_last_voter_support_it() {
    for voter_is_last in [false, true] {
        let mut cluster = Cluster::new(2);
        restart(&mut cluster, 1, FeatureLevel::LATEST);
        cluster.kill(&[2]);
        if voter_is_last {
            restart(&mut cluster, 2, FeatureLevel::LATEST);
        } else {
            cluster.controller_state.voter_supports(OTHER_VOTER, FeatureLevel::LATEST);
        }
        cluster.wait(10_000);
        assert_eq!(cluster.image.feature_level, FeatureLevel::INITIAL);
        cluster.controller_state.voter_supports(OTHER_VOTER, FeatureLevel::LATEST);
        restart(&mut cluster, 2, FeatureLevel::LATEST);
        assert_eq!(cluster.image.feature_level, FeatureLevel::LATEST);
    }
}

#[test]
fn brokers_and_groups_get_settings_only_at_their_level_and_within_bounds() {
    let mut cluster = Cluster::new(1);
    let change = |entity, name: &str| EntitySettingsChange {
        entity,
        replace: false,
        edits: vec![(name.to_owned(), Edit::Set("2".to_owned()))],
    };
    let of_broker = |id, name| AdminRequest::AlterEntitySettings(vec![change(ConfigEntity::Broker(NodeId(id)), name)]);
    let of_groups = |ids: std::ops::Range<u32>| {
        let changes = ids.map(|id| change(ConfigEntity::Group(id.to_string()), "consumer.session.timeout.ms"));
        AdminRequest::AlterEntitySettings(changes.collect())
    };
    assert_eq!(refused(cluster.admin(of_broker(1, "log.roll.ms"))), RequestErrorKind::InvalidRequest);
    assert_eq!(refused(cluster.admin(of_groups(0..1))), RequestErrorKind::InvalidRequest);

    cluster.controller_state.voter_supports(OTHER_VOTER, FeatureLevel::LATEST);
    restart(&mut cluster, 1, FeatureLevel::LATEST);
    succeeded(cluster.admin(of_broker(1, "log.roll.ms")));
    assert_eq!(refused(cluster.admin(of_broker(1, "min.insync.replicas"))), RequestErrorKind::InvalidSetting);
    assert_eq!(refused(cluster.admin(of_broker(2, "log.roll.ms"))), RequestErrorKind::InvalidRequest);
    assert_eq!(*cluster.image.broker_settings, [(NodeId(1), overrides(&[("log.roll.ms", "2")]))].into());
    succeeded(cluster.admin(of_groups(0..10_000)));
    assert_eq!(refused(cluster.admin(of_groups(10_000..10_001))), RequestErrorKind::OverLimit);
}

#[test]
fn a_broker_below_the_clusters_level_is_refused() {
    let mut cluster = Cluster::new(1);
    cluster.controller_state.voter_supports(OTHER_VOTER, FeatureLevel::LATEST);
    restart(&mut cluster, 1, FeatureLevel::LATEST);
    let Reply::Refused(refusal) = restart(&mut cluster, 1, FeatureLevel::INITIAL) else { panic!("it is registered") };
    assert!(refusal.message.contains("run a later release"), "{refusal}");
}
