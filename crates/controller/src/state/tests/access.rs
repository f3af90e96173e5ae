//! Rules and users.

use std::sync::Arc;

use highwater_metadata::access::*;

use super::super::access::{MAX_COMPARED, MAX_RULES, MAX_SELECTED, MAX_USERS};
use super::*;

fn root() -> Requester {
    Requester { principal: "User:root".into(), host: [10, 0, 0, 1].into() }
}

fn rule(number: usize) -> Arc<Acl> {
    Arc::new(Acl {
        resource_type: ResourceType::Topic,
        pattern: Pattern::Prefixed,
        name: format!("t{number:05}").into(),
        principal: "User:app".into(),
        host: Host::parse("*").unwrap(),
        operation: Operation::Read,
        permission: Permission::Allow,
    })
}

fn password(user: &str, hash: Hash, seed: Option<u8>) -> CredentialChange {
    let credential = seed.map(|seed| Credential::from_salted_password(hash, &[seed], vec![1], 4096));
    CredentialChange { user: user.into(), hash, credential }
}

impl Cluster {
    fn create_rules(&mut self, numbers: impl IntoIterator<Item = usize>) -> Reply {
        self.admin(AdminRequest::CreateRules { rules: numbers.into_iter().map(rule).collect(), by: root() })
    }

    /// Returns how many rules each filter deleted.
    fn delete_rules(&mut self, filters: Vec<AclFilter>) -> Vec<Result<usize, RequestErrorKind>> {
        let Reply::RulesDeleted(results) = self.admin(AdminRequest::DeleteRules { filters, by: root() }) else {
            panic!("another kind of reply")
        };
        results.into_iter().map(|result| result.map(|rules| rules.len()).map_err(|refusal| refusal.kind)).collect()
    }

    fn change_credential(&mut self, change: CredentialChange) -> Reply {
        self.admin(AdminRequest::ChangeCredentials { changes: vec![change], by: root() })
    }
}

#[test]
fn a_rule_is_stored_once_and_the_history_says_who_asked() {
    let mut cluster = Cluster::new(1);
    let before = cluster.image.history.latest();
    succeeded(cluster.create_rules([1, 1]));
    succeeded(cluster.create_rules([1]));
    assert_eq!((cluster.image.rules.len(), cluster.image.history.latest()), (1, before + 1));
    let rule = "the rule to allow User:app Read on every topic that starts with t00001";
    assert_eq!(cluster.last_event(), format!("cluster: added {rule}, because User:root asked for it from 10.0.0.1"));
    assert_eq!(cluster.delete_rules(vec![AclFilter::default(); 2]), [Ok(1), Ok(1)]);
    assert_eq!((cluster.image.rules.len(), cluster.image.history.latest()), (0, before + 2));
    assert!(cluster.last_event().starts_with(&format!("cluster: removed {rule}")));
}

#[test]
fn a_large_change_gets_a_bounded_number_of_events() {
    let mut cluster = Cluster::new(1);
    let before = cluster.image.history.latest();
    succeeded(cluster.create_rules(0..1000));
    assert_eq!(cluster.image.history.latest(), before + 257);
    assert!(cluster.last_event().contains("made 744 more changes"));
}

#[test]
fn the_rules_and_the_work_of_deleting_them_are_bounded() {
    let mut cluster = Cluster::new(1);
    cluster.image.rules.insert(&(0..MAX_RULES).map(rule).collect::<Vec<_>>());
    assert_eq!(refused(cluster.create_rules([MAX_RULES])), RequestErrorKind::OverLimit);
    succeeded(cluster.create_rules([0]));

    const { assert!(MAX_SELECTED < MAX_RULES) };
    assert_eq!(cluster.delete_rules(vec![AclFilter::default()]), [Err(RequestErrorKind::OverLimit)]);
    let broad = AclFilter { operation: Some(Operation::Write), ..AclFilter::default() };
    let results = cluster.delete_rules(vec![broad; MAX_COMPARED / MAX_RULES + 1]);
    assert_eq!(results[results.len() - 2..], [Ok(0), Err(RequestErrorKind::OverLimit)]);
    assert_eq!(cluster.image.rules.len(), MAX_RULES);

    let exact = |number| AclFilter { name: Some(rule(number).name.to_string()), ..AclFilter::default() };
    assert_eq!(cluster.delete_rules((0..500).map(exact).collect()), [Ok(1); 500]);
}

#[test]
fn a_user_lasts_as_long_as_one_of_its_credentials() {
    let mut cluster = Cluster::new(1);
    for hash in Hash::ALL {
        succeeded(cluster.change_credential(password("app", hash, Some(1))));
    }
    succeeded(cluster.change_credential(password("app", Hash::Sha256, Some(2))));
    assert_eq!(cluster.image.credential("app", Hash::Sha256), password("", Hash::Sha256, Some(2)).credential.as_ref());
    assert!(cluster.last_event().starts_with("cluster: set the SCRAM-SHA-256 password of user app, because User:root"));
    for hash in Hash::ALL {
        assert_eq!(cluster.image.users.len(), 1);
        succeeded(cluster.change_credential(password("app", hash, None)));
        assert_eq!(
            refused(cluster.change_credential(password("app", hash, None))),
            RequestErrorKind::UnknownCredential
        );
    }
    assert!(cluster.image.users.is_empty());
}

#[test]
fn a_cluster_that_is_full_of_users_still_changes_their_passwords() {
    let mut cluster = Cluster::new(1);
    let mut change = password("", Hash::Sha256, Some(1));
    for number in 0..MAX_USERS {
        change.user = number.to_string();
        cluster.image.users.apply(&change);
    }
    assert_eq!(refused(cluster.change_credential(password("new", Hash::Sha256, Some(1)))), RequestErrorKind::OverLimit);
    succeeded(cluster.change_credential(password("7", Hash::Sha512, Some(1))));
}
