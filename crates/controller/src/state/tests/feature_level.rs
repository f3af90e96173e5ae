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
fn a_broker_below_the_clusters_level_is_refused() {
    let mut cluster = Cluster::new(1);
    cluster.controller_state.voter_supports(OTHER_VOTER, FeatureLevel::LATEST);
    restart(&mut cluster, 1, FeatureLevel::LATEST);
    let Reply::Refused(refusal) = restart(&mut cluster, 1, FeatureLevel::INITIAL) else { panic!("it is registered") };
    assert!(refusal.message.contains("run a later release"), "{refusal}");
}
