use std::collections::BTreeMap;

use super::listeners::machine_name;
use super::*;

const CLEAN: &str = "node.id=2\nprocess.roles=broker,controller\nlisteners=PLAINTEXT://a:1,CONTROLLER://a:2\n\
    controller.quorum.voters=1@b:2,2@a:2\nauto.create.topics.enable=false\nlog.dirs=/données\n";

pub(super) fn load(file: &[u8], environment: &[(&str, &str)], overrides: &[&str]) -> Result<Config, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("server.properties");
    std::fs::write(&path, file).unwrap();
    let sources = Sources {
        file: Some(path),
        environment: environment.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect(),
        overrides: overrides.iter().map(|&text| text.to_owned()).collect(),
    };
    Config::load(&sources).map_err(|error| error.to_string())
}

/// Loads settings that are separated by spaces.
pub(super) fn with(settings: &str) -> Result<Config, String> {
    load(b"", &[], &settings.split_whitespace().collect::<Vec<_>>())
}

pub(super) fn effective(config: Result<Config, String>) -> BTreeMap<String, String> {
    let text = config.unwrap().effective();
    text.lines().filter_map(|line| line.split_once('=')).map(|(name, value)| (name.into(), value.into())).collect()
}

#[test]
fn with_nothing_set_there_is_one_combined_node_on_localhost() {
    let found = effective(with(""));
    assert_eq!(found["process.roles"], "broker,controller");
    assert_eq!(found["listeners"], "PLAINTEXT://localhost:9092,CONTROLLER://127.0.0.1:0");
    assert_eq!(found["advertised.listeners"], "PLAINTEXT://localhost:9092");
}

#[test]
fn the_image_listens_everywhere_and_keeps_data_where_the_volume_is() {
    let image = ("HIGHWATER_IMAGE", "true");
    let found = effective(load(b"", &[image], &[]));
    assert!(found["listeners"].starts_with("PLAINTEXT://:9092,"));
    assert_eq!(found["log.dirs"], "/var/lib/kafka/data");
    assert_eq!(effective(load(b"", &[image, ("KAFKA_CFG_NODE_ID", "0")], &[]))["log.dirs"], "/bitnami/kafka/data");
    assert_eq!(effective(load(b"log.dir=/mine", &[image], &[]))["log.dirs"], "/mine");
}

#[test]
fn flags_beat_the_environment_which_beats_the_file() {
    let partitions =
        |environment, overrides| effective(load(b"num.partitions=2", environment, overrides))["num.partitions"].clone();
    let all = [("KAFKA_NUM_PARTITIONS", "3"), ("KAFKA_CFG_NUM_PARTITIONS", "\"4\""), ("HIGHWATER_NUM_PARTITIONS", "5")];
    assert_eq!([0, 1, 2, 3].map(|count| partitions(&all[..count], &[])), ["2", "3", "4", "5"]);
    assert_eq!(partitions(&all, &["num.partitions=6"]), "6");
    assert_eq!(partitions(&all, &["num.partitions="]), "1");
}

#[test]
fn each_image_has_its_variable_for_the_cluster_id() {
    for variable in ["CLUSTER_ID", "KAFKA_CLUSTER_ID", "KAFKA_KRAFT_CLUSTER_ID"] {
        assert_eq!(effective(load(b"", &[(variable, "any text")], &[]))["cluster.id"], "any text");
    }
}

#[test]
fn an_untidy_file_reads_like_a_clean_one() {
    let clean = effective(load(CLEAN.as_bytes(), &[], &[]));
    assert_eq!(clean["log.dirs"], "/données");
    let utf16: Vec<_> = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(effective(load(&utf16, &[], &[])), clean);
    for untidy in [
        format!("\u{feff}{}", CLEAN.replace('\n', " \t\r\n")),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('=', ": ").replace(',', " , "),
        CLEAN.replace(',', ",\\ \n    "),
        CLEAN.replace('=', " = \"").replace('\n', "\"\n"),
        CLEAN.replace("false", "False").replace("broker,controller", "controller,broker").replace("PLAIN", "plain"),
        format!("# from C:\\users\\me\n[kafka]\nbroker.rack=\n{}\\", CLEAN.trim_end()),
    ] {
        assert_eq!(effective(load(untidy.as_bytes(), &[], &[])), clean, "{untidy:?}");
    }
}

#[test]
fn the_effective_settings_are_a_file_that_means_the_same() {
    let map = "listener.security.protocol.map=PLAINTEXT:PLAINTEXT";
    for setting in
        ["broker.rack=a\\b #1", "broker.rack=\"'a'\"", "broker.rack=a\u{1b}\0\tb", "log.retention.hours=1", map]
    {
        let first = load(CLEAN.as_bytes(), &[], &[setting]).unwrap().effective();
        assert_eq!(load(first.as_bytes(), &[], &[]).unwrap().effective(), first);
        assert!(!first.replace('\n', "").contains(char::is_control), "{setting:?}");
    }
}

#[test]
fn a_message_never_holds_a_control_character() {
    let error = with("process.roles=controller controller.listener.names=a\u{1b}b").unwrap_err();
    assert!(error.contains("add A\\u001bB://"), "{error:?}");
}

#[test]
fn a_scrambled_file_is_refused_in_one_line_or_can_be_written_out_and_read_again() {
    let text = format!(
        "{CLEAN}broker.rack=a.b\nnum.partitons=2\nlistener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT"
    );
    let pieces: Vec<_> = text.split_inclusive(['=', ',', ':', '\n']).collect();
    let marks = ["\\u001b", "\\t", "\\n", "\\\n", "\\", "\"", "'", " ", "#", "\n", "=", "-1", "99999999999999999999"];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..150 {
        let mut changed = pieces.clone();
        for _ in 0..random.usize(1..4) {
            let from = if random.u8(..4) == 0 { &pieces[..] } else { &marks };
            changed.insert(random.usize(..=changed.len()), from[random.usize(..from.len())]);
        }
        let file = changed.concat();
        let lines: Vec<_> = match load(file.as_bytes(), &[], &[]) {
            Ok(config) => {
                let effective = config.effective();
                assert_eq!(
                    load(effective.as_bytes(), &[], &[]).map(|it| it.effective()),
                    Ok(effective.clone()),
                    "{file:?}"
                );
                effective.lines().map(str::to_owned).chain(config.notes().iter().map(Note::to_string)).collect()
            }
            Err(error) => vec![error],
        };
        assert!(!lines.concat().contains(char::is_control), "{lines:?}");
    }
}

#[test]
fn a_file_that_could_be_misread_is_refused_with_its_line() {
    for (file, expected) in [
        (&b"node.id=1\nlog.dirs=/data # the big disk"[..], "line 2: log.dirs is followed by a comment"),
        (b"log.dirs=/donn\xe9es", "line 1: this is not UTF-8"),
        (b"n\0o\0d\0e\0", "line 1: this is not UTF-8"),
        (b"log.dirs=C:\\kafka\\data", "line 1: log.dirs is a Windows path"),
        (b"metadata.log.dir=D:\\kafka", "line 1: metadata.log.dir is a Windows path"),
        (b"\nlog.dirs=\\users", "line 2: \\u is not followed"),
        (b"\n\nnum.partitions=many", "line 3: num.partitions cannot be \"many\""),
        (b"node.id\n", "line 1: node.id has no value"),
        (b"services:\n  kafka:\n    image: x", "is a node setting"),
    ] {
        let error = load(file, &[], &[]).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_slip_gets_a_suggestion_and_java_settings_get_one_line() {
    let environment =
        [("KAFKA_HEAP_OPTS", "-Xmx1g"), ("KAFKA_JMX_PORT", "1"), ("KAFKA_A___B__C_D", "1"), ("PATH", "/")];
    let file =
        b"num.partitons=3\nnum.io.threads=8\ntransaction.state.log.load.buffer.size=1\ncontroller.quorum.voter=1@a:1";
    let config = load(file, &environment, &["retention.ms=1"]).unwrap();
    let notes: Vec<_> = config.notes().iter().map(Note::to_string).collect();
    let endings = [
        "KAFKA_A___B__C_D: \"a-b_c.d\" is not a node setting",
        "did you mean controller.quorum.voters?",
        "line 1: \"num.partitons\" is not a node setting; did you mean num.partitions?",
        "did you mean log.retention.ms?",
        "KAFKA_HEAP_OPTS, KAFKA_JMX_PORT, num.io.threads, transaction.state.log.load.buffer.size",
    ];
    assert!(notes.len() == endings.len() && notes.iter().zip(endings).all(|(a, b)| a.ends_with(b)), "{notes:#?}");
}

#[test]
fn an_empty_file_gets_a_warning() {
    assert!(matches!(load(b"", &[], &[]).unwrap().notes(), [Note::Warning(text)] if text.starts_with("no setting")));
}

#[test]
fn listeners_and_advertised_listeners_stand_in_for_each_other() {
    let found = effective(with("listeners=my-net_1://:1,PLAINTEXT://0.0.0.0:2,OUT://[::1]:3"));
    let name = machine_name();
    assert_eq!(found["advertised.listeners"], format!("MY-NET_1://{name}:1,PLAINTEXT://{name}:2,OUT://[::1]:3"));
    assert_eq!(found["inter.broker.listener.name"], "PLAINTEXT");

    let found = effective(with("advertised.listeners=IN://kafka:1 broker.id=0 controller.quorum.voters=0@kafka:2"));
    assert_eq!((&*found["listeners"], &*found["node.id"]), ("IN://:1,CONTROLLER://:2", "0"));
}

#[test]
fn the_controller_listener_is_hidden_from_clients() {
    let found = effective(with(
        "listeners=PLAINTEXT://:1,Quorum://:2 advertised.listeners=PLAINTEXT://a:1,QUORUM://0.0.0.0:2 \
         controller.listener.names=quorum listener.security.protocol.map=plaintext:PLAINTEXT,QUORUM:plaintext,SSL:SSL",
    ));
    assert_eq!(found["advertised.listeners"], "PLAINTEXT://a:1");
}

#[test]
fn a_controller_may_name_an_inter_broker_listener_that_it_lacks() {
    let config = with("process.roles=controller listeners=CONTROLLER://:1 inter.broker.listener.name=PLAINTEXT");
    assert!(config.unwrap().listeners.broker.is_empty());
}

#[test]
fn a_single_node_may_give_only_its_bootstrap_server() {
    let config = with("listeners=PLAINTEXT://:1,CONTROLLER://:2 controller.quorum.bootstrap.servers=localhost:2");
    assert_eq!(effective(config)["controller.quorum.voters"], "1@localhost:2");
}

#[test]
fn what_cannot_be_honoured_stops_the_node_in_one_line() {
    for (settings, expected) in [
        ("zookeeper.connect=zk:port", "write host:port"),
        ("zookeeper.connect=tcp://zk:2181", "write host:port"),
        ("log.dirs=/a,/b", "log.dirs names 2 directories"),
        ("controller.quorum.bootstrap.servers=a:1,b:1", "node.id is not set"),
        ("node.id=1 controller.quorum.bootstrap.servers=a:1,b:1", "add CONTROLLER://:PORT"),
        ("controller.quorum.bootstrap.servers=1@a:1", "write host:port"),
        ("controller.quorum.bootstrap.servers=a:1,a:1", "the address a:1 twice"),
        ("create.topics=a:0:1", "write name:partitions:replicas"),
        ("create.topics=a:1:1:shred", "write name:partitions:replicas"),
        ("create.topics=a/b:1:1", "write name:partitions:replicas"),
        ("principal.builder.class=a.B", "principal.builder.class names a Java class"),
        ("authorizer.class.name=a.B", "authorizer.class.name names a Java class"),
        ("security.inter.broker.protocol=SSL", "the listener SSL is not among them"),
        ("advertised.listeners=PLAINTEXT://0.0.0.0:1", "advertised.listeners gives PLAINTEXT the host 0.0.0.0"),
        ("listeners=A://:1 listener.security.protocol.map=B:PLAINTEXT", "add A:PLAINTEXT"),
        ("listeners=A://:1 advertised.listeners=B://b:1", "advertised.listeners has B, which listeners lacks"),
        ("listeners=A://:1,B://:2", "inter.broker.listener.name must be one of A, B"),
        ("listeners=A://:1,a://:2", "the name A twice"),
        ("listeners=PLAINTEXT://:1,B://b:1", "the port 1 twice"),
        ("listeners=A://:1 http.listener=:1", "http.listener has the entry"),
        ("listeners=localhost:9092", "write NAME://host:port"),
        ("listeners=A://:99999", "write NAME://host:port"),
        ("listeners=CONTROLLER://:1", "listeners has none for clients"),
        ("listeners=A://:1 controller.quorum.voters=1@a:2", "add CONTROLLER://:PORT"),
        ("node.id=1 broker.id=2", "remove broker.id"),
        ("controller.quorum.voters=1@a:1,2@b:1", "node.id is not set"),
        ("controller.quorum.voters=a:1", "write id@host:port"),
        ("node.id=1 controller.quorum.voters=1@a:1,1@b:1", "the id 1 twice"),
        ("node.id=3 controller.quorum.voters=1@a:1", "add CONTROLLER://:PORT"),
        ("node.id=1 process.roles=broker controller.quorum.voters=1@a:1", "which is only a broker"),
        ("process.roles=broker", "controller.quorum.voters is not set"),
        ("broker.heartbeat.interval.ms=5000", "less than broker.session.timeout.ms"),
        ("node.id", "node.id has no value"),
    ] {
        let error = with(settings).expect_err(settings);
        assert!(error.contains(expected) && !error.contains('\n'), "{settings}: {error}");
    }
}

#[test]
fn secrets_stay_out_of_notes_and_effective_settings() {
    let config = with("sasl.jaas.config=hunter2 ssl.key.password=hunter2 pasword=hunter2").unwrap();
    assert!(!format!("{} {config:?}", config.effective()).contains("hunter2"));
}
