//! `highwater up`: it keeps its data, says what goes wrong, and leaves nothing running.

use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;

use rustix::process::{Pid, Signal, test_kill_process};
use tempfile::tempdir;

use crate::support::{PROGRAM, Running, get, highwater, last_words, refusal, signal, until};

/// A row of the table that the command prints.
struct Row {
    address: String,
    pid: u32,
    http: String,
}

fn up(directory: &Path, arguments: &[&str]) -> Command {
    let mut command = highwater(&["up", "--data-dir"]);
    command.arg(directory).args(arguments);
    if !arguments.contains(&"--port") {
        command.args(["--port", "0"]);
    }
    command
}

fn start(command: &mut Command) -> (Running, Vec<Row>) {
    let running = Running::start(command);
    let lines = running.read_to("Ctrl-C stops");
    let rows = lines.iter().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, "broker" | "controller", address, pid, url] => {
            Some(Row { address: address.into(), pid: pid.parse().ok()?, http: url.split('/').nth(2)?.into() })
        }
        _ => None,
    });
    (running, rows.collect())
}

/// Connecting to a paused node times out once its backlog is full, which does not show that it is gone.
fn is_running(row: &Row) -> bool {
    TcpStream::connect(&row.address).err().is_none_or(|error| error.kind() == ErrorKind::TimedOut)
}

fn metric(row: &Row, line: &str) -> bool {
    get(&row.http, "/metrics").is_some_and(|(_, text)| text.lines().any(|found| found == line))
}

#[test]
fn six_nodes_start_and_stop_and_the_next_run_has_their_data() {
    let data = tempdir().unwrap();
    // The shell's settings are not the cluster's.
    let (mut running, rows) = start(up(data.path(), &[]).env("KAFKA_NODE_ID", "7"));
    assert_eq!(rows.len(), 6);
    assert!(highwater(&["topic", "create", "kept", "-b", &rows[0].address]).output().unwrap().status.success());
    assert!(refusal(&mut up(data.path(), &[])).contains("a cluster is already running"));
    running.signal(Signal::INT);
    assert!(running.wait().success());
    assert!(!rows.iter().any(is_running));

    assert!(refusal(&mut up(data.path(), &["--controllers", "1"])).contains("is 3, and cannot change"));
    // Folders from before the lab marked them are still taken for its own.
    std::fs::remove_file(data.path().join("broker-1/lab-node.v1")).unwrap();
    let (_running, rows) = start(&mut up(data.path(), &[]));
    assert!(metric(&rows[0], "highwater_topics 1"));
}

#[test]
fn a_killed_node_is_reported_and_the_rest_go_on() {
    let data = tempdir().unwrap();
    let (mut running, rows) = start(&mut up(data.path(), &["--brokers", "2", "--controllers", "1"]));
    signal(rows[1].pid, Signal::KILL);
    running.read_to("broker 2 was killed by signal 9");
    until("broker 1 hears of it", || metric(&rows[0], "highwater_live_brokers 1"));
    assert!(!is_running(&rows[1]));
    running.signal(Signal::HUP);
    assert!(running.wait().success());
    assert!(!rows.iter().any(is_running));
}

#[test]
fn nodes_die_with_a_killed_parent_even_if_paused() {
    let data = tempdir().unwrap();
    let (running, rows) = start(&mut up(data.path(), &["--brokers", "1", "--controllers", "1"]));
    signal(rows[0].pid, Signal::STOP);
    running.signal(Signal::KILL);
    until("every node is gone", || !rows.iter().any(is_running));
}

#[test]
fn what_keeps_a_cluster_from_starting_takes_one_line() {
    let data = tempdir().unwrap();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    assert!(refusal(&mut up(data.path(), &["--port", &port])).contains(&format!("the port {port} is in use")));
    for (arguments, expected) in [
        (["--port", "65535"], "not all between 1 and 65535"),
        (["--brokers", "0"], "1 to 100 brokers"),
        (["--override", "num.partitions=0"], "num.partitions cannot be"),
        (["--override", "node.id=4"], "sets node.id itself"),
        (["--override", "listener.security.protocol.map=PLAINTEXT:SSL"], "cannot have SSL"),
    ] {
        let line = last_words(&mut up(data.path(), &arguments), 2);
        assert!(line.contains(expected), "{line}");
    }
}

/// Returns a small cluster for a test suite, whose temporary files go to `scratch`.
fn throw_away(scratch: &Path, arguments: &[&str]) -> Command {
    let mut command = highwater(&["up", "--brokers", "1", "--controllers", "1"]);
    command.args(arguments).current_dir(scratch).env("TMPDIR", scratch).env("PATH", "/usr/bin:/bin");
    command
}

fn is_empty(directory: &Path) -> bool {
    directory.read_dir().unwrap().next().is_none()
}

/// A zombie has ended, although nobody may ever wait for it in a container.
fn has_ended(pid: &str) -> bool {
    let is_gone = test_kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap()).is_err();
    is_gone || std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains(") Z "))
}

#[test]
fn clusters_on_free_ports_run_side_by_side_print_one_line_and_leave_nothing() {
    let scratch = tempdir().unwrap();
    let arguments = ["--port", "0", "--lab-port", "0", "--json"];
    let endings = [Signal::TERM, Signal::KILL];
    let clusters = endings.map(|_| Running::start(&mut throw_away(scratch.path(), &arguments)));
    let lines = clusters.each_ref().map(|running| running.read_to("{").concat());
    for ((mut running, line), ending) in clusters.into_iter().zip(lines).zip(endings) {
        let ready: serde_json::Value = serde_json::from_str(&line).unwrap();
        let addresses = ["bootstrap_servers", "lab"].map(|key| ready[key].as_str().unwrap());
        assert!(addresses.iter().all(|address| TcpStream::connect(address).is_ok()), "{line}");
        running.signal(ending);
        assert_eq!(running.wait().success(), ending == Signal::TERM);
        assert_eq!(running.lines.iter().next(), None);
        until("the cluster is gone", || addresses.iter().all(|address| TcpStream::connect(address).is_err()));
    }
    until("the data is gone", || is_empty(scratch.path()));
}

#[test]
fn a_command_gets_the_cluster_and_its_exit_code_is_passed_on() {
    let scratch = tempdir().unwrap();
    let script =
        r#"sleep 600 & echo $!; "$0" topic create orders -b "$BOOTSTRAP_SERVERS" && "$0" fault kill 1 && exit 7"#;
    let mut running = Running::start(&mut throw_away(scratch.path(), &["--", "sh", "-c", script, PROGRAM]));
    let lines = running.read_to("killed broker 1");
    assert_eq!(running.wait().code(), Some(7));
    assert!(is_empty(scratch.path()));
    until("what the command left running is gone", || has_ended(&lines[0]));

    let line = refusal(&mut throw_away(scratch.path(), &["--", "no-such-program"]));
    assert!(line.contains("cannot run no-such-program") && is_empty(scratch.path()), "{line}");
}

#[test]
fn a_command_gets_the_first_signal_and_does_not_outlive_the_second_or_a_kill() {
    let scratch = tempdir().unwrap();
    let script = "trap 'echo got it' TERM; echo $$ is ready; while true; do sleep 1; done";
    for (ending, code) in [(Signal::INT, Some(128 + 9)), (Signal::KILL, None)] {
        let mut running = Running::start(&mut throw_away(scratch.path(), &["--", "sh", "-c", script]));
        let line = running.read_to("is ready").concat();
        running.signal(Signal::TERM);
        running.read_to("got it");
        running.signal(ending);
        assert_eq!(running.wait().code(), code);
        until("nothing is left", || has_ended(line.trim_end_matches(" is ready")) && is_empty(scratch.path()));
    }
}
