use std::net::IpAddr;
use std::sync::Arc;

use fastrand::Rng;

use super::Authorizer;
use crate::MetadataImage;
use crate::access::Operation::{All, Alter, AlterConfigs, Describe, DescribeConfigs, Read, Write};
use crate::access::Permission::{Allow, Deny};
use crate::access::*;
use crate::settings::Settings;

const APP: &str = "User:app";
const HERE: &str = "10.0.0.1";

fn authorizer(open_without_rules: bool) -> Authorizer {
    let pairs = [
        ("authorizer.class.name", "org.apache.kafka.metadata.authorizer.StandardAuthorizer"),
        ("super.users", "User:root; User:CN=a,O=b;"),
        ("allow.everyone.if.no.acl.found", if open_without_rules { "true" } else { "false" }),
    ];
    Authorizer::new(&Settings::new(pairs).unwrap())
}

fn ip(address: &str) -> IpAddr {
    address.parse().unwrap()
}

fn topic_rule(permission: Permission, operation: Operation, name: &str) -> Acl {
    let resource_type = ResourceType::Topic;
    let pattern = Pattern::Literal;
    let host = Host::parse("*").unwrap();
    Acl { resource_type, pattern, name: name.into(), principal: APP.into(), host, operation, permission }
}

fn image(rules: &[Acl]) -> MetadataImage {
    let mut image = MetadataImage { cluster_id: Some("c".into()), ..MetadataImage::default() };
    image.rules.insert(&rules.iter().cloned().map(Arc::new).collect::<Vec<_>>());
    image
}

fn allows(rules: &[Acl], host: &str, operation: Operation) -> bool {
    authorizer(false).allows(&image(rules), APP, ip(host), operation, Resource::Topic("t"))
}

/// Returns every name of up to `longest` of these letters.
fn names(letters: &str, longest: usize) -> Vec<String> {
    let mut names = vec![String::new()];
    for _ in 0..longest {
        names = names.iter().flat_map(|name| letters.chars().map(move |c| format!("{name}{c}"))).collect();
        names.push(String::new());
    }
    names
}

fn random_rules(rng: &mut Rng) -> Vec<Acl> {
    let mut names = names("abé", 3);
    names.retain(|name| !name.is_empty());
    let rule = |rng: &mut Rng| Acl {
        resource_type: rng.choice([ResourceType::Topic, ResourceType::Topic, ResourceType::Group]).unwrap(),
        pattern: *rng.choice(Pattern::ALL).unwrap(),
        name: if rng.u8(..4) == 0 { WILDCARD.into() } else { rng.choice(&names).unwrap().as_str().into() },
        principal: rng.choice([APP, APP, EVERYONE, "User:other"]).unwrap().into(),
        host: Host::parse(rng.choice(["*", "*", HERE, "10.0.0.2"]).unwrap()).unwrap(),
        operation: rng.choice([All, Read, Write, Describe]).unwrap(),
        permission: rng.choice([Allow, Allow, Deny]).unwrap(),
    };
    (0..rng.usize(..24)).map(|_| rule(rng)).collect()
}

#[test]
fn the_search_agrees_with_reading_every_rule() {
    // These reach beyond every rule's name, so they stand for all the resources that could exist.
    let resources = [names("abé", 3), names("abé", 3).iter().map(|name| format!("{name}z")).collect()].concat();
    let resources = [resources, vec!["*z".to_owned()]].concat();
    let mut seen_everything = 0;
    for seed in 0..400 {
        let mut rules = random_rules(&mut Rng::with_seed(seed));
        let open = seed % 2 == 0;
        rules.push(Acl { resource_type: ResourceType::Cluster, ..topic_rule(Allow, Describe, CLUSTER_NAME) });
        let authorizer = authorizer(open);
        let image = image(&rules);
        let allows = |operation, resource: Resource<'_>| {
            let about = |rule: &&Acl| rule.resource_type == resource.resource_type() && rule.covers(resource.name());
            let says = |permission| {
                rules.iter().filter(about).any(|rule| {
                    let to_caller = *rule.principal != *"User:other" && rule.host.as_str() != "10.0.0.2";
                    to_caller && rule.permission == permission && rule.covers_operation(operation)
                })
            };
            let expected = !says(Deny) && (says(Allow) || (open && rules.iter().filter(about).count() == 0));
            let found = authorizer.allows(&image, APP, ip(HERE), operation, resource);
            assert_eq!(found, expected, "seed {seed}: {operation} on {resource}");
            found
        };
        let count = |allowed: &dyn Fn(&str) -> bool| resources.iter().filter(|name| allowed(name)).count();
        let writable = count(&|name| allows(Write, Resource::Topic(name)));
        let on_some = authorizer.allows_on_some(&image, APP, ip(HERE), Write, ResourceType::Topic);
        assert_eq!(on_some, writable > 0, "seed {seed}");
        let visible = count(&|name| allows(Describe, Resource::Topic(name)) & allows(Describe, Resource::Group(name)));
        let everything = authorizer.may_describe_everything(&image, APP, ip(HERE));
        assert_eq!(everything, visible == resources.len(), "seed {seed}");
        seen_everything += usize::from(everything);
    }
    assert!((10..390).contains(&seen_everything), "{seen_everything}");
}

#[test]
fn a_filter_finds_what_it_selects() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let all = image(&random_rules(&mut rng)).rules;
        let everything = AclFilter::default();
        let filter = AclFilter {
            resource_type: rng.bool().then_some(ResourceType::Topic),
            names: rng.choice([Names::Any, Names::Covering, Names::Only(Pattern::Prefixed)]).unwrap(),
            name: rng.choice([None, Some("*"), Some("ab"), Some("a")]).unwrap().map(str::to_owned),
            ..AclFilter::default()
        };
        let expected: Vec<_> = all.selected_by(&everything).filter(|rule| filter.selects(rule)).collect();
        assert_eq!(all.selected_by(&filter).collect::<Vec<_>>(), expected, "seed {seed}");
    }
}

#[test]
fn only_a_rule_that_allows_implies_other_operations() {
    assert!(allows(&[topic_rule(Allow, Alter, "t")], HERE, Describe));
    assert!(allows(&[topic_rule(Allow, AlterConfigs, "t")], HERE, DescribeConfigs));
    assert!(!allows(&[topic_rule(Allow, AlterConfigs, "t")], HERE, Describe));
    assert!(allows(&[topic_rule(Allow, Write, "t"), topic_rule(Deny, Read, "t")], HERE, Describe));
    assert!(!allows(&[topic_rule(Allow, Write, "t"), topic_rule(Deny, All, "*")], HERE, Describe));
}

#[test]
fn hosts_compare_as_addresses() {
    let from = |host| [Acl { host: Host::parse(host).unwrap(), ..topic_rule(Allow, Read, "t") }];
    for (spelling, caller) in [
        (HERE, "::ffff:10.0.0.1"),
        ("::FFFF:10.0.0.1", HERE),
        ("0:0:0:0:0:0:0:1", "::1"),
        ("fe80:0:0:0:0:0:0:1%2", "fe80::1"),
    ] {
        assert!(allows(&from(spelling), caller, Read), "{spelling}");
        assert!(!allows(&from(spelling), "10.0.0.2", Read), "{spelling}");
    }
    assert_eq!(["", "localhost", "10.0.0.0/8", "10.0.0.*"].map(Host::parse), [None, None, None, None]);
}

#[test]
fn an_image_that_was_never_loaded_admits_only_super_users() {
    let admits = |authorizer: &Authorizer, principal| {
        let image = &MetadataImage::default();
        let host = ip(HERE);
        [
            authorizer.allows(image, principal, host, Read, Resource::Topic("t")),
            authorizer.allows_on_some(image, principal, host, Write, ResourceType::Topic),
            authorizer.may_describe_everything(image, principal, host),
        ]
    };
    assert_eq!([APP, ""].map(|principal| admits(&authorizer(true), principal)), [[false; 3]; 2]);
    assert_eq!(admits(&authorizer(true), "User:CN=a,O=b"), [true; 3]);
    assert_eq!(admits(&Authorizer::new(&Settings::default()), APP), [true; 3]);
}

#[test]
fn a_check_allocates_nothing() {
    let prefixed = |name| Acl { pattern: Pattern::Prefixed, ..topic_rule(Allow, Write, name) };
    let image = image(&["s", "sa", "shop."].map(prefixed));
    let authorizer = authorizer(false);
    let host = ip(HERE);
    let check = || assert!(authorizer.allows(&image, APP, host, Write, Resource::Topic("shop.orders")));
    assert_eq!(allocation_counter::measure(check).count_total, 0);
}

#[test]
fn rules_and_users_are_stored_and_an_older_image_opens_without_them() {
    let mut image = image(&random_rules(&mut Rng::with_seed(1)));
    let credential = Credential::from_salted_password(Hash::Sha256, &[7; 32], vec![201, 202], 4096);
    image.users.apply(&CredentialChange { user: "app".into(), hash: Hash::Sha256, credential: Some(credential) });
    assert!(!image.rules.is_empty() && !format!("{image:?}").contains("201"));
    let mut stored = serde_json::to_value(&image).unwrap();
    stored["rules"].as_array_mut().unwrap().reverse();
    assert_eq!(serde_json::from_value::<MetadataImage>(stored.clone()).unwrap(), image);
    stored.as_object_mut().unwrap().retain(|field, _| !matches!(field.as_str(), "rules" | "users"));
    assert_eq!(serde_json::from_value::<MetadataImage>(stored).unwrap(), self::image(&[]));
}
