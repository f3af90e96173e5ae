use super::tests::{effective, load, with};
use super::*;

/// Loads the variables of a container, which has no file.
fn container(variables: &[(&str, &str)]) -> Result<Config, String> {
    let all = variables.iter().chain(&[("HIGHWATER_IMAGE", "true")]);
    let environment = all.map(|&(name, value)| (name.to_owned(), value.to_owned())).collect();
    Config::load(&Sources { environment, ..Sources::default() }).map_err(|error| error.to_string())
}

#[test]
fn each_images_way_to_list_an_ensemble_gives_the_same_voters() {
    for variables in [
        &[("ZOOKEEPER_SERVER_ID", "2"), ("ZOOKEEPER_SERVERS", "a:2888:3888;b:2889:3888;c:2888:3888")][..],
        &[("ZOO_SERVER_ID", "2"), ("ZOO_SERVERS", "a:2888:3888,b:2889:3888, c:2888:3888")],
        &[("ZOO_SERVER_ID", "2"), ("ZOO_SERVERS", "c:2888:3888::3,b:2889:3888::2,a:2888:3888::1")],
        &[
            ("ZOO_MY_ID", "2"),
            (
                "ZOO_SERVERS",
                "server.1=a:2888:3888;1 server.2=b:2889:3888:participant;0.0.0.0:2181 server.3=c:2888:3888",
            ),
        ],
    ] {
        let config = container(variables).unwrap();
        assert!(matches!(config.zookeeper, ZooKeeper::StandIn { client_port: 2181 }), "{variables:?}");
        let found = effective(Ok(config));
        assert_eq!(found["controller.quorum.voters"], "2181001@a:2888,2181002@b:2889,2181003@c:2888");
        assert_eq!((&*found["node.id"], &*found["listeners"]), ("2181002", "CONTROLLER://:2889"));
    }
}

#[test]
fn a_container_stands_in_only_if_nothing_makes_it_a_kafka_node() {
    let kind = |variables| container(variables).unwrap().zookeeper;
    assert!(matches!(kind(&[("ZOOKEEPER_CLIENT_PORT", "32181")]), ZooKeeper::StandIn { client_port: 32181 }));
    assert!(matches!(kind(&[("ZOOKEEPER_PORT", "tcp://10.0.0.1:2181")]), ZooKeeper::Undecided(_)));
    assert!(matches!(kind(&[("ZOO_MY_ID", "1"), ("KAFKA_NODE_ID", "1")]), ZooKeeper::Unused));
    assert!(matches!(kind(&[("ZOO_MY_ID", "1"), ("KAFKA_ZOOKEEPER_CONNECT", "zk")]), ZooKeeper::Connect(_)));
    for variable in ["KAFKA_BROKER_ID", "KAFKA_LOG_DIRS", "CLUSTER_ID"] {
        let config = container(&[("ZOOKEEPER_HOST", "zk"), (variable, "1")]).unwrap();
        assert!(matches!(config.zookeeper, ZooKeeper::Unused), "{variable}");
    }
    let service = [("ZOO_PORT", "tcp://10.0.0.1:1"), ("ZOO_PORT_1_TCP_PORT", "1"), ("ZOO_SERVICE_HOST", "10.0.0.1")];
    assert!(matches!(container(&service).unwrap().zookeeper, ZooKeeper::Undecided(_)));
    assert!(matches!(with("").unwrap().zookeeper, ZooKeeper::Unused));
}

#[test]
fn zookeepers_own_file_is_read_without_a_brokers_variables() {
    let found = effective(load(b"dataDir=/zk\nclientPort=2182", &[("KAFKA_LISTENERS", "A://:1")], &[]));
    assert_eq!((&*found["listeners"], &*found["log.dirs"]), ("CONTROLLER://:2182", "/zk/highwater"));
}

#[test]
fn a_zookeeper_that_cannot_be_stood_in_for_stops_the_node() {
    for (variable, value, expected) in [
        ("ZOO_ENABLE_AUTH", "yes", "neither TLS nor logins"),
        ("ZOOKEEPER_SECURE_CLIENT_PORT", "2182", "neither TLS nor logins"),
        ("KAFKA_OPTS", "-Xmx1g -Dzookeeper.requireClientAuthScheme=sasl", "neither TLS nor logins"),
        ("SERVER_JVMFLAGS", "-Dzookeeper.sessionRequireClientSASLAuth=true", "neither TLS nor logins"),
        ("ZOO_CFG_EXTRA", "tickTime=1 secureClientPort=2182", "neither TLS nor logins"),
        ("ZOO_MY_ID", "2", "nothing lists the others"),
        ("ZOOKEEPER_CLIENT_PORT", "high", "write a number"),
        ("ZOO_SERVERS", "a:2888:3888,b:2888:3888", "lacks this one's id"),
        ("ZOO_SERVERS", "a,b", "write host:port:port"),
    ] {
        let error = container(&[(variable, value)]).unwrap_err();
        assert!(error.contains(expected), "{variable}: {error}");
    }
    container(&[("ZOO_ENABLE_AUTH", "no"), ("JVMFLAGS", "-Dzookeeper.enforce.auth.enabled=false")]).unwrap();
}

#[test]
fn a_broker_without_an_id_gets_one_from_its_address_and_its_settings_read_back_the_same() {
    let broker =
        |host: &str| with(&format!("zookeeper.connect=zk/a broker.id=-1 advertised.host.name={host}")).unwrap();
    assert_eq!(broker("a").node_id, broker("a").node_id);
    assert_ne!(broker("a").node_id, broker("b").node_id);
    let again = load(broker("a").effective().as_bytes(), &[], &[]).unwrap();
    assert!(matches!(&again.zookeeper, ZooKeeper::Connect(it) if it.chroot == "/a" && it.servers[0].port == 2181));
    assert_eq!(again.effective(), broker("a").effective());
}

#[test]
fn voters_or_the_role_of_controller_take_the_place_of_zookeeper() {
    for setting in ["controller.quorum.voters=1@localhost:2", "process.roles=broker,controller"] {
        let config = with(&format!("zookeeper.connect=zk:2181 {setting}")).unwrap();
        assert!(matches!(config.zookeeper, ZooKeeper::Unused));
        assert!(config.notes().iter().any(|note| note.to_string().starts_with("ZooKeeper is unused")));
    }
    assert!(matches!(with("zookeeper.connect=zk process.roles=broker").unwrap().zookeeper, ZooKeeper::Connect(_)));
}

#[test]
fn a_broker_knows_that_it_asks_for_a_protected_zookeeper() {
    for (setting, expected) in [
        ("zookeeper.set.acl=true", Some(Connect::ACLS)),
        ("zookeeper.set.acl=true zookeeper.ssl.client.enable=TRUE", Some(Connect::TLS)),
        ("zookeeper.set.acl=false", None),
    ] {
        let config = with(&format!("zookeeper.connect=zk {setting}")).unwrap();
        assert!(matches!(config.zookeeper, ZooKeeper::Connect(it) if it.protection == expected), "{setting}");
    }
}

#[test]
fn an_ensemble_can_be_listed_in_a_mounted_file() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("zoo.cfg");
    std::fs::write(&file, "dataDir=/data\nserver.1=a:2888:3888;2181\nserver.2=b:2888:3888;2182\n").unwrap();
    let sources = Sources { environment: [("ZOO_MY_ID".to_owned(), "2".to_owned())].into(), ..Sources::default() };
    let server = stand_in::Server::of_container(&sources, &file).unwrap();
    assert_eq!(server.settings()["controller.quorum.voters"], "2181001@a:2888,2181002@b:2888");
    assert_eq!(server.client_port, 2182);
}

#[test]
fn the_directory_that_holds_data_is_found_and_two_are_refused() {
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let paths = folders.each_ref().map(|folder| folder.path().to_str().unwrap());
    assert_eq!(image::used_directory(&paths).unwrap(), None);
    std::fs::write(folders[1].path().join("node.json"), "").unwrap();
    assert_eq!(image::used_directory(&paths).unwrap(), Some(paths[1]));
    std::fs::write(folders[0].path().join("node.copy.json"), "").unwrap();
    assert!(image::used_directory(&paths).unwrap_err().to_string().contains("set log.dirs"));

    let partition = folders[0].path().join("orders-0");
    std::fs::create_dir(&partition).unwrap();
    assert!(!image::holds_topic(folders[0].path()));
    std::fs::write(partition.join("topic.json"), "").unwrap();
    assert!(image::holds_topic(folders[0].path()));
}

#[test]
fn a_leftover_host_name_changes_nothing_without_a_plaintext_listener() {
    let named = "listeners=INTERNAL://localhost:1 listener.security.protocol.map=INTERNAL:PLAINTEXT";
    for settings in ["", "controller.quorum.voters=1@localhost:2", named] {
        let config = with(&format!("{settings} advertised.host.name=a")).unwrap();
        assert!(config.notes().iter().any(|note| note.to_string().starts_with("advertised.host.name is ignored")));
        let (found, plain) = (effective(Ok(config)), effective(with(settings)));
        assert!(["listeners", "advertised.listeners"].iter().all(|it| found[*it] == plain[*it]), "{settings}");
    }
}

#[test]
fn a_node_that_is_alone_with_settings_for_several_says_so() {
    let warns =
        |settings| with(settings).unwrap().notes().iter().any(|it| it.to_string().contains("cluster of its own"));
    assert!(warns("default.replication.factor=3") && warns("min.insync.replicas=2"));
    assert!(!warns("min.insync.replicas=1") && !warns("min.insync.replicas=2 controller.quorum.voters=1@localhost:2"));
}

#[test]
fn an_address_can_be_given_as_a_host_and_a_port() {
    for (settings, bound, told) in [
        ("advertised.host.name=a", ":9092", "a:9092"),
        ("advertised.host.name=a advertised.port=1", ":9092", "a:1"),
        ("advertised.host.name=a port=2", ":2", "a:2"),
        ("advertised.host.name=a port=tcp://10.0.0.1:1", ":9092", "a:9092"),
        ("advertised.host.name=a listeners=PLAINTEXT://:3", ":3", "a:3"),
        ("advertised.host.name=a advertised.listeners=PLAINTEXT://b:4", ":4", "b:4"),
    ] {
        let overrides: Vec<_> = settings.split(' ').collect();
        let found = effective(load(b"", &[("HIGHWATER_IMAGE", "true")], &overrides));
        assert!(found["listeners"].starts_with(&format!("PLAINTEXT://{bound},")), "{settings}: {found:?}");
        assert_eq!(found["advertised.listeners"], format!("PLAINTEXT://{told}"), "{settings}");
    }
}

#[test]
fn topics_are_listed_with_any_usual_separator() {
    let topics = |text| container(&[("KAFKA_CREATE_TOPICS", text)]).unwrap().initial_topics;
    let found = topics("a:4:1, b:1:2:compact,delete,c");
    let policies: Vec<_> = found.iter().map(|topic| topic.cleanup_policy.as_deref()).collect();
    assert_eq!(policies, [None, Some("compact,delete"), None]);
    assert_eq!((found[0].partitions, found[1].replication_factor, found[2].partitions), (Some(4), Some(2), None));
    assert_eq!(topics("a:4:1\nb:1:2:compact,delete\nc\n"), found);
    assert_eq!(topics("a:4:1;b:1:2:compact,delete;c"), found);
}
