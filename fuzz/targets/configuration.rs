//! The properties reader, the checks of a node's configuration or a ZooKeeper server's, and dynamic settings.
//!
//! The input is a properties file. If it has the byte 0xfd, the lines after that are the environment. An empty
//! file is left out, as in a container. `$DATA` in it stands for a folder with ZooKeeper's `myid`.

#![no_main]

use std::fs;
use std::sync::LazyLock;

use highwater_fuzz::{Hints, assert_one_line, hints, scratch};
use highwater_metadata::ConfigMap;
use highwater_metadata::settings::{Edit, Settings, Target, TopicSettings, keys};
use highwater_node::{Config, ConfigError, Origin, Sources, parse_properties};
use tempfile::TempDir;

const SEEDS: [&[u8]; 13] = [
    b"node.id=1\n",
    b"node.id=2\nprocess.roles=broker,controller\nlisteners=PLAINTEXT://a:1,CONTROLLER://[::1]:2\n\
      controller.quorum.voters=1@b:2,2@[::1]:2\nlog.dirs=/data\nhttp.listener=:8080\nbroker.rack=a\\\n b\n",
    b"node.id: 4\r\nprocess.roles = broker\r\nlisteners=IN://:1,OUT://:2\r\nadvertised.listeners=IN://a:1,OUT://b:2\r\n\
      listener.security.protocol.map=IN:PLAINTEXT,OUT:PLAINTEXT,CONTROLLER:PLAINTEXT\r\n\
      inter.broker.listener.name=IN\r\ncontroller.quorum.voters=1@b:2\r\n# note\r\n",
    b"listeners=SASL_PLAINTEXT://:1\nsasl.enabled.mechanisms=PLAIN\nsuper.users=User:a;User:b\n\
      listener.name.sasl_plaintext.plain.sasl.jaas.config=a.PlainLoginModule required user_a=\"b\";\n",
    b"num.partitions=3\n\xfdKAFKA_NODE_ID=1\nKAFKA_CFG_LOG_RETENTION_HOURS=\"1\"\nHIGHWATER_IMAGE=true\n",
    b"broker.id=-1\nzookeeper.connect=a:1,b,[::1]:2/kafka\nadvertised.host.name=c\nadvertised.port=3\nport=4\n",
    b"\xfdHIGHWATER_IMAGE=1\nKAFKA_ZOOKEEPER_CONNECT=a\nKAFKA_CREATE_TOPICS=a:3:1,b:1:2:compact,delete;c\n",
    b"clientPort=1\ndataDir=$DATA\nserver.1=a:2:3:participant;4\nserver.2=[::1]:2:3;0.0.0.0:4\n",
    b"\xfdHIGHWATER_IMAGE=1\nZOOKEEPER_CLIENT_PORT=1\nZOOKEEPER_SERVER_ID=2\nZOOKEEPER_SERVERS=a:2:3;b:2:3\n",
    b"\xfdHIGHWATER_IMAGE=1\nALLOW_ANONYMOUS_LOGIN=yes\nZOO_SERVER_ID=5\nZOO_SERVERS=0.0.0.0:2:3::5,b:2:3::6\n",
    b"\xfdHIGHWATER_IMAGE=1\nZOO_MY_ID=1\nZOO_CFG_EXTRA=server.1=a:2:3;4 server.2=b:2:3\nJVMFLAGS=-Dzookeeper.a=b\n",
    b"leader.replication.throttled.replicas=0:1, 1:2\nfollower.replication.throttled.replicas=*\ncleanup.policy=compact\n",
    b"consumer.session.timeout.ms=50000\n",
];
const WORDS: &str = "\\u00e9 \\u001b \\t \\n \\r \\\n \u{feff} \" ' # :// SSL SASL_SSL PLAINTEXT CONTROLLER 0.0.0.0 [::] \
                     -1 65536 2147483648 9223372036854775807 true false ssl. sasl. listener.name. KAFKA_ ___ \
                     ZOO_ server. :: ; :observer secureClientPort";
/// Parts of the names of settings that would make the loader look up a host, or read a file, that the input names.
const OUTWARD_SETTINGS: [&str; 5] = ["bootstrap", "location", "filename", "credentials", "auth.login"];
const DATA: &str = "$DATA";

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| {
    let folder = scratch();
    fs::write(folder.path().join("myid"), "2\n").unwrap();
    folder
});

hints!({
    let lines = keys::ALL.iter().map(|row| format!("\n{}={}\n", row.name, row.default.unwrap_or("a")));
    Hints::new(SEEDS, lines.chain(WORDS.split(' ').cycle().take(keys::ALL.len()).map(str::to_owned)))
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut parts = data.splitn(2, |&byte| byte == 0xfd);
    let file = parts.next().unwrap_or_default();
    let environment = String::from_utf8_lossy(parts.next().unwrap_or_default());
    let properties = parse_properties(&encoding_rs::UTF_8.decode(file).0).into_iter().flatten();
    let properties: Vec<_> = properties.map(|property| (property.name, property.value)).collect();
    // The search for a misspelled name is slow, so an input is tried on only one kind of resource.
    alter([Target::Topic, Target::Cluster, Target::Broker, Target::Group][data.len() % 4], &properties);
    if reaches_outward(&properties, &environment) {
        return;
    }
    let with_folder = str::from_utf8(file).map(|text| text.replace(DATA, FOLDER.path().to_str().unwrap()));
    match load(with_folder.as_ref().map_or(file, String::as_bytes), &environment) {
        Ok(config) => {
            config.notes().iter().for_each(|note| assert_one_line(&note.to_string()));
            let effective = config.effective();
            effective.lines().for_each(assert_one_line);
            // A file with the replacement character is taken to be in the wrong encoding.
            if !effective.contains("is set, and hidden") && !effective.contains('\u{fffd}') {
                let again = load(effective.as_bytes(), "").unwrap_or_else(|error| panic!("{error}"));
                assert_eq!(again.effective(), effective, "the effective settings are a file that means the same");
            }
        }
        Err(error) => {
            assert_one_line(&error.to_string());
            if let Some(Origin::File { line, .. }) = error.origin {
                assert!((1..=file.split(|byte| b"\r\n".contains(byte)).count()).contains(&line), "{error}");
            }
        }
    }
});

fn load(file: &[u8], environment: &str) -> Result<Config, ConfigError> {
    let path = FOLDER.path().join("server.properties");
    fs::write(&path, file).unwrap();
    let variables = environment.lines().filter_map(|line| line.split_once('='));
    let environment = variables.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
    Config::load(&Sources { file: Some(path).filter(|_| !file.is_empty()), environment, ..Sources::default() })
}

fn reaches_outward(properties: &[(String, String)], environment: &str) -> bool {
    let names = properties.iter().filter(|(_, value)| value != DATA).map(|(name, _)| name.as_str());
    let names_other_data = names.chain([environment]).any(|text| text.to_lowercase().contains("datadir"));
    let mut texts = properties.iter().map(|(name, _)| name.as_str()).chain([environment]);
    names_other_data
        || texts.any(|text| {
            let text = text.to_lowercase().replace('_', ".");
            OUTWARD_SETTINGS.iter().any(|part| text.contains(part))
        })
}

/// What a client sets or appends is stored in a form that is valid, and that stays as it is.
fn alter(target: Target, properties: &[(String, String)]) {
    for edit in [Edit::Set, Edit::Append] {
        let edits = Vec::from_iter(properties.iter().map(|(name, value)| (name.clone(), edit(value.clone()))));
        match target.edit(&ConfigMap::new(), &edits) {
            Ok(stored) => {
                assert_eq!(target.validate(&stored).unwrap(), stored);
                if target == Target::Topic {
                    TopicSettings::resolve(&stored, &ConfigMap::new(), &Settings::default());
                }
            }
            Err(error) => assert_one_line(&error.to_string()),
        }
    }
}
