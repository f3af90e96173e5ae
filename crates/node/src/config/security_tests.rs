use highwater_security::sasl::{Hash, Mechanism};

use super::tests::load;
use super::*;

const PLAIN: &str = "org.apache.kafka.common.security.plain.PlainLoginModule required";
const SCRAM: &str = "org.apache.kafka.common.security.scram.ScramLoginModule required";
const AUTHORIZER: &str = "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer";
const TWO: &str = "listeners=OUT://:1,IN://:2\ninter.broker.listener.name=IN\n\
    listener.security.protocol.map=OUT:SASL_PLAINTEXT,IN:PLAINTEXT\n";

fn with(lines: &str) -> Result<Config, String> {
    load(lines.as_bytes(), &[], &[])
}

fn warnings(config: &Config) -> String {
    config.notes().iter().map(Note::to_string).collect::<Vec<_>>().join("\n")
}

#[test]
fn protection_that_cannot_be_given_stops_the_node_in_one_line_without_secrets() {
    let jaas = "listener.name.out.plain.sasl.jaas.config";
    for (lines, expected) in [
        ("listeners=SSL://:1".to_owned(), "the listener SSL cannot have SSL"),
        ("listeners=SSL://:1\nssl.keystore.location=/missing.pem".to_owned(), "cannot have SSL"),
        ("listeners=SSL://:1\nssl.keystore.location=/a\nssl.keystore.type=JCEKS".to_owned(), "use PEM, JKS or PKCS12"),
        ("listeners=SSL://:1\nssl.key.credentials=hunter2".to_owned(), "that ssl.key.credentials names"),
        ("http.listener=https://:1".to_owned(), "http.listener cannot have TLS: a private key"),
        (
            "process.roles=broker\nnode.id=2\ncontroller.quorum.voters=1@a:1\nsasl.enabled.mechanisms=PLAIN\n\
             listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:SASL_PLAINTEXT"
                .to_owned(),
            "module in listener.name.controller.plain.sasl.jaas.config a username",
        ),
        (TWO.to_owned(), "OUT cannot have SASL_PLAINTEXT: it has no mechanism"),
        (format!("{TWO}sasl.enabled.mechanisms=PLAIN,GSSAPI"), "has \"GSSAPI\", which Highwater lacks"),
        (format!("{TWO}sasl.enabled.mechanisms=PLAIN"), "PLAIN has no users; set listener.name.out.plain"),
        (format!("{TWO}{jaas}={PLAIN} user_a=\"hunter2;"), "malformed: expected a closing quote"),
        (format!("{TWO}{jaas}=my.Ldap required user_a=hunter2;"), "use Kafka's PlainLoginModule"),
        (format!("{TWO}java.security.auth.login.config=/missing"), "cannot read the JAAS file /missing"),
        ("config.providers=env".to_owned(), "which Highwater would take as they are"),
        (format!("{AUTHORIZER}\nsuper.users=admin"), "write User:NAME"),
        (format!("{AUTHORIZER}\nlisteners=A://:1,CONTROLLER://:2"), "would turn every node away"),
        ("listener.name.a.ssl.client.auth=always".to_owned(), "ssl.client.auth cannot be \"always\""),
    ] {
        let error = with(&lines).expect_err(&lines);
        assert!(error.contains(expected) && !error.contains('\n') && !error.contains("hunter2"), "{lines}: {error}");
    }
}

#[test]
fn logins_come_from_variables_in_either_spelling_or_from_a_jaas_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("KafkaServer {{ {PLAIN} user_a=x; }}; out.KafkaServer {{ {SCRAM}; }};")).unwrap();
    let (options, scram) =
        (format!("-Xmx1g -Djava.security.auth.login.config={}", file.path().display()), format!("{SCRAM};"));
    let both = Hash::ALL.map(Mechanism::Scram);
    for (variable, value, expected) in [
        ("KAFKA_OPTS", &options, &both[..]),
        ("KAFKA_LISTENER_NAME_OUT_SCRAM___SHA___512_SASL_JAAS_CONFIG", &scram, &both[1..]),
        ("KAFKA_LISTENER_NAME_OUT_SCRAM_SHA_256_SASL_JAAS_CONFIG", &scram, &both[..1]),
    ] {
        let config = load(TWO.as_bytes(), &[(variable, value)], &[]).unwrap();
        assert_eq!(config.security.guards["OUT"].sasl.as_ref().unwrap().mechanisms, expected, "{variable}");
    }
}

#[test]
fn the_nodes_own_login_counts_only_where_nodes_call() {
    let lines = format!("{TWO}sasl.jaas.config={PLAIN} username=node password=hunter2 user_app=hunter2;");
    let config = with(&lines.replace("IN:PLAINTEXT", "IN:SASL_PLAINTEXT")).unwrap();
    let knows = |listener: &str, user| config.security.guards[listener].sasl.as_ref().unwrap().password(user).is_some();
    assert!(knows("IN", "node") && knows("OUT", "app") && !knows("OUT", "node"));
    assert!(config.security.guards["CONTROLLER"].authenticates(), "the private listener is a side door");
    assert_eq!(warnings(&config), "");
}

#[test]
fn what_is_left_open_or_has_no_effect_gets_a_warning_and_no_secret_is_shown() {
    let lines = format!(
        "{TWO}listener.name.out.plain.sasl.jaas.config={PLAIN} user_a=hunter2;\nsuper.users=User:a\n\
         listener.name.uot.ssl.key.password=hunter2\nlistener.name.out.ssl.client.auht=required"
    );
    let config = with(&lines).unwrap();
    for expected in [
        "the listener IN does not ask who is calling: whoever can reach it can act as a node",
        "without authorizer.class.name everyone may do everything",
        "listener.name.uot.ssl.key.password has no effect",
        "\"listener.name.out.ssl.client.auht\" is not a node setting",
    ] {
        assert!(warnings(&config).contains(expected), "{expected}: {}", warnings(&config));
    }
    assert!(config.effective().contains("# listener.name.out.plain.sasl.jaas.config is set, and hidden"));
    assert!(!format!("{} {config:?}", config.effective()).contains("hunter2"));
}
