//! `highwater server`: what stops it, and how it stops.

use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use tempfile::tempdir;

use crate::support::{Running, highwater, refusal};

/// What a node logs once clients can use it.
const SERVING: &str = "is ready";

/// Returns a combined node on any free port.
fn server(directory: &Path, settings: &[&str]) -> Command {
    let mut command = highwater(&["server", "--override", "listeners=PLAINTEXT://localhost:0"]);
    command.env("KAFKA_LOG_DIRS", directory).args(settings.iter().flat_map(|setting| ["--override", setting]));
    command
}

#[test]
fn a_bad_configuration_gives_one_line_and_writes_nothing() {
    let folder = tempdir().unwrap();
    let file = folder.path().join("server.properties");
    let data = folder.path().join("data");
    assert!(refusal(server(&data, &[]).arg(&file)).contains("cannot read the configuration file"));
    fs::write(&file, "num.io.threads=8\nnum.partitions=several\n").unwrap();
    assert!(refusal(server(&data, &[]).arg(&file)).contains("server.properties, line 2: num.partitions cannot be"));
    let line = refusal(server(&data, &[]).env("KAFKA_ZOOKEEPER_CONNECT", "localhost:first"));
    assert!(line.contains("KAFKA_ZOOKEEPER_CONNECT: zookeeper.connect"), "{line}");
    assert!(!data.exists());
}

#[test]
fn check_prints_the_settings_in_force_and_writes_nothing() {
    let folder = tempdir().unwrap();
    let data = folder.path().join("data");
    let output = server(&data, &["log.retention.hours=1", "num.partitons=2"]).arg("--check").output().unwrap();
    assert!(output.status.success() && !data.exists());
    assert!(String::from_utf8(output.stdout).unwrap().contains("\nlog.retention.ms=3600000\n"));
    assert!(String::from_utf8(output.stderr).unwrap().contains("did you mean num.partitions?"));
}

#[test]
fn a_busy_port_gives_one_line_and_writes_nothing() {
    let folder = tempdir().unwrap();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let data = folder.path().join("data");
    let port = taken.local_addr().unwrap().port();
    for (setting, scheme) in [("listeners", "PLAINTEXT://"), ("http.listener", "")] {
        let line = refusal(&mut server(&data, &[&format!("{setting}={scheme}localhost:{port}"), "num.io.threads=8"]));
        assert!(line.contains(&format!("localhost:{port}: the port is in use")) && line.ends_with(setting), "{line}");
    }
    assert!(!data.exists());
}

#[test]
fn a_directory_serves_one_process_one_node_and_one_cluster() {
    let data = tempdir().unwrap();
    let mut first = Running::start(&mut server(data.path(), &["cluster.id=first"]));
    first.read_to(SERVING);
    assert!(refusal(&mut server(data.path(), &[])).contains("locked by another process"));
    first.signal(Signal::TERM);
    assert!(first.wait().success());
    assert!(refusal(&mut server(data.path(), &["node.id=2"])).contains("belongs to node 1"));
    assert!(refusal(&mut server(data.path(), &["cluster.id=second"])).contains("belongs to cluster \"first\""));
    Running::start(&mut server(data.path(), &[])).read_to("is starting");
}

#[test]
fn a_damaged_file_for_kafkas_tools_does_not_stop_a_node_unless_kafka_has_run_there() {
    let data = tempdir().unwrap();
    Running::start(&mut server(data.path(), &[])).read_to("is starting");
    fs::write(data.path().join("meta.properties"), "# Written by Highwatdr").unwrap();
    Running::start(&mut server(data.path(), &[])).read_to("is starting");
    fs::write(data.path().join("recovery-point-offset-checkpoint"), "").unwrap();
    assert!(refusal(&mut server(data.path(), &[])).contains("written by Apache Kafka"));
}

#[test]
fn a_directory_of_kafkas_or_an_unusable_one_is_left_untouched() {
    let data = tempdir().unwrap();
    let kafka_file = data.path().join("meta.properties");
    fs::write(&kafka_file, "version=1\nnode.id=1\n").unwrap();
    assert!(refusal(&mut server(data.path(), &[])).contains("written by Apache Kafka"));
    assert!(refusal(&mut server(&kafka_file.join("below"), &[])).contains("cannot use the data directory"));
    assert_eq!(fs::read_dir(data.path()).unwrap().count(), 1);
}

#[test]
fn a_healthy_run_logs_a_few_lines_of_json_and_no_warning() {
    let data = tempdir().unwrap();
    let mut node = Running::start(&mut server(data.path(), &["logging.format=json"]));
    let mut lines = node.read_to(SERVING);
    node.signal(Signal::INT);
    assert!(node.wait().success());
    lines.extend(node.lines.iter());
    assert!(lines.len() < 25, "{lines:#?}");
    for line in &lines {
        let entry: serde_json::Value = serde_json::from_str(line).unwrap();
        assert!(entry["level"] == "INFO" && entry["message"].is_string(), "{lines:#?}");
    }
}

#[test]
fn a_broker_that_never_finds_its_controller_still_stops_cleanly() {
    let data = tempdir().unwrap();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let voters = format!("controller.quorum.voters=9@{}", silent.local_addr().unwrap());
    let mut node = Running::start(&mut server(data.path(), &["process.roles=broker", "node.id=1", &voters]));
    node.read_to("is starting");
    node.signal(Signal::TERM);
    assert!(node.wait().success());
}
