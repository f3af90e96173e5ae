//! The properties reader, and the checks of a node's configuration.
//!
//! The input is a properties file. If it has the byte 0xfd, the lines after that are the environment.

#![no_main]

use std::fs;
use std::sync::LazyLock;

use highwater_fuzz::{Hints, assert_one_line, hints, scratch};
use highwater_metadata::settings::keys;
use highwater_node::{Config, ConfigError, Origin, Sources};
use tempfile::TempDir;

const SEEDS: [&[u8]; 5] = [
    b"node.id=1\n",
    b"node.id=2\nprocess.roles=broker,controller\nlisteners=PLAINTEXT://a:1,CONTROLLER://[::1]:2\n\
      controller.quorum.voters=1@b:2,2@[::1]:2\nlog.dirs=/data\nhttp.listener=:8080\nbroker.rack=a\\\n b\n",
    b"node.id: 4\r\nprocess.roles = broker\r\nlisteners=IN://:1,OUT://:2\r\nadvertised.listeners=IN://a:1,OUT://b:2\r\n\
      listener.security.protocol.map=IN:PLAINTEXT,OUT:PLAINTEXT,CONTROLLER:PLAINTEXT\r\n\
      inter.broker.listener.name=IN\r\ncontroller.quorum.voters=1@b:2\r\n# note\r\n",
    b"listeners=SASL_PLAINTEXT://:1\nsasl.enabled.mechanisms=PLAIN\nsuper.users=User:a;User:b\n\
      listener.name.sasl_plaintext.plain.sasl.jaas.config=a.PlainLoginModule required user_a=\"b\";\n",
    b"num.partitions=3\n\xfdKAFKA_NODE_ID=1\nKAFKA_CFG_LOG_RETENTION_HOURS=\"1\"\nHIGHWATER_IMAGE=true\n",
];
const WORDS: &str = "\\u00e9 \\u001b \\t \\n \\r \\\n \u{feff} \" ' # :// SSL SASL_SSL PLAINTEXT CONTROLLER 0.0.0.0 [::] \
                     -1 65536 2147483648 9223372036854775807 true false ssl. sasl. listener.name. KAFKA_ ___";

static FOLDER: LazyLock<TempDir> = LazyLock::new(scratch);

hints!({
    let lines = keys::ALL.iter().map(|row| format!("\n{}={}\n", row.name, row.default.unwrap_or("a")));
    Hints::new(SEEDS, lines.chain(WORDS.split(' ').cycle().take(keys::ALL.len()).map(str::to_owned)))
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut parts = data.splitn(2, |&byte| byte == 0xfd);
    let file = parts.next().unwrap_or_default();
    match load(file, &String::from_utf8_lossy(parts.next().unwrap_or_default())) {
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
    Config::load(&Sources { file: Some(path), environment, ..Sources::default() })
}
