//! The parts of a check that need no cluster. `tests/acceptance/test_check.py` runs whole checks.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::journal::{Journal, OutputCopy};
use super::output_key::RecordParts;
use super::trial::TrialRun;
use super::*;

fn feed(records: &[(&str, &str)]) -> Feed {
    let record = |&(key, value): &(&str, &str)| FeedRecord {
        key: key.into(),
        value: Some(value.into()),
        headers: vec![("id".into(), Some(key.into()))],
    };
    Feed::new(records.iter().map(record).collect())
}

fn text(record: FeedRecord) -> String {
    assert_eq!(record.headers[0].1.as_ref(), Some(&record.key));
    format!("{} {}", String::from_utf8_lossy(&record.key), String::from_utf8_lossy(&record.value.unwrap()))
}

fn check(promise: Promise) -> Check {
    Check {
        program: PathBuf::new(),
        command: Vec::new(),
        input: "in".to_owned(),
        output: "out".to_owned(),
        promise,
        partitions: 1,
        output_key: OutputKey::Key,
        feed: Feed::default(),
        trials: vec![Trial::KillAfterWrite, Trial::Rebalance],
        timeout: Duration::ZERO,
        max_stall: Duration::ZERO,
        service_log: None,
        recording: Recording::default(),
    }
}

fn come_out(journal: &mut Journal, key: &str) {
    let parts = RecordParts { key: Some(key.as_bytes()), value: None, headers: Vec::new() };
    journal.add_output(&parts, OutputCopy { partition: 0, offset: 0, seen_at: Instant::now() });
}

/// Plays a trial that feeds some keys, and in which some come out.
fn play(journal: &mut Journal, trial: Trial, fed: &[&str], out: &[&str]) -> TrialRun {
    std::thread::sleep(Duration::from_millis(1));
    let run = TrialRun::begin(trial);
    fed.iter().for_each(|&key| journal.add_record(key.into(), 0));
    out.iter().for_each(|key| come_out(journal, key));
    TrialRun { ended: Instant::now(), ..run }
}

#[test]
fn a_copy_has_a_new_key_of_the_same_form_wherever_the_key_was() {
    let numbers = feed(&[("1", r#"{"id":1,"n":1}"#), ("7", r#"{"id":7,"n":1}"#)]);
    assert_eq!(text(numbers.record(1)), r#"7 {"id":7,"n":1}"#);
    assert_eq!(text(numbers.record(2)), r#"8 {"id":8,"n":1}"#);
    assert_eq!(text(feed(&[("a", r#"{"o":{"id":"a"}}"#)]).record(2)), r#"a-3 {"o":{"id":"a-3"}}"#);
    let uuid = feed(&[("123e4567-e89b-12d3-a456-426614174000", "pear")]);
    assert_eq!(text(uuid.record(255)), "123e4567-e89b-12d3-a456-c0c0000000ff pear");
}

#[test]
fn no_key_is_fed_twice() {
    let feed = feed(&[("a", ""), ("a-2", ""), ("a-2-2", ""), ("5", ""), ("05", "")]);
    assert_eq!((0..500).map(|index| feed.record(index).key).collect::<HashSet<_>>().len(), 500);
}

#[test]
fn a_key_is_found_where_the_option_says_and_its_place_is_suggested() {
    let parts =
        RecordParts { key: None, value: Some(br#"{"a":{"b":7},"c.d":"x"}"#), headers: vec![(b"h", Some(b"y"))] };
    let find =
        |place: &str| place.parse::<OutputKey>().unwrap().find(&parts).map(|key| String::from_utf8(key).unwrap());
    assert_eq!(["json:a.b", "json:c.d", "header:h"].map(|place| find(place).unwrap()), ["7", "x", "y"]);
    assert_eq!(["key", "json:a", "json:e", "header:i"].map(find), [None, None, None, None]);

    let mut journal = Journal::new(OutputKey::Key);
    journal.add_record("7".into(), 0);
    journal.add_output(&parts, OutputCopy { partition: 0, offset: 0, seen_at: Instant::now() });
    assert_eq!((journal.unmatched, journal.key_seen_at.unwrap().to_string()), (1, "json:a.b".to_owned()));
}

#[test]
fn a_late_record_is_not_lost_and_a_repeat_counts_where_it_came_out() {
    let mut journal = Journal::new(OutputKey::Key);
    let runs = [
        play(&mut journal, Trial::Baseline, &["a", "b"], &["a"]),
        play(&mut journal, Trial::KillAfterWrite, &["c"], &["a", "b", "c"]),
        play(&mut journal, Trial::Rebalance, &["d", "e"], &["e"]),
    ];
    let report = |promise| CheckReport::new(&check(promise), &journal, &runs, None).trials;
    let results = |promise| report(promise).iter().map(|trial| trial.result).collect::<Vec<_>>();
    assert_eq!(results(Promise::AtLeastOnce), [TrialResult::Held, TrialResult::Held, TrialResult::Broken]);
    assert_eq!(results(Promise::ExactlyOnce), [TrialResult::Held, TrialResult::Broken, TrialResult::Broken]);
    let trials = report(Promise::ExactlyOnce);
    assert_eq!((&trials[1].duplicated[..], &trials[2].lost[..]), (&["a".to_owned()][..], &["d".to_owned()][..]));
}

#[test]
fn a_stuck_service_has_not_lost_what_it_has_not_committed() {
    let mut journal = Journal::new(OutputKey::Key);
    let baseline = play(&mut journal, Trial::Baseline, &["a"], &["a"]);
    let kill = play(&mut journal, Trial::KillAfterWrite, &["b"], &[]);
    let runs = [baseline, TrialRun { stuck: Some("nothing came out".to_owned()), gave_up: true, ..kill }];
    let trials = CheckReport::new(&check(Promise::AtLeastOnce), &journal, &runs, Some("stuck")).trials;
    assert_eq!((trials[1].result, trials[1].lost.len()), (TrialResult::Stuck, 0));
    assert_eq!(trials[2].result, TrialResult::NotTried);
}
