//! The verdict, on crafted histories.

use std::time::Duration;

use super::history::TransactionOutcome::{self, Abandoned, Aborted, Committed, Fenced, NotFenced, Unknown};
use super::history::{FinalRead, History, PartitionEnd, Transaction};
use super::verdict::TransactionVerdict;
use crate::checker::verdict::{Divergence, Finding, Outcome, UNREADABLE, Write};

/// The number of the transaction that each test is about. Ten committed ones and an aborted one come before it.
const LAST: u64 = 11;

/// Returns the record of a transaction in a partition. Each has one in both partitions, at the offset of its number.
fn record(transaction: u64, partition: i32) -> Finding {
    Finding { write: 2 * transaction + partition as u64, partition, offset: Some(transaction as i64) }
}

/// Returns a history in which every reader and the copier got the last transaction's records in these partitions.
fn history(last: TransactionOutcome, readable_in: &[i32]) -> History {
    let mut history = History::default();
    for (number, outcome) in (0..).zip([Committed; 10].into_iter().chain([Aborted, last])) {
        let records = [record(number, 0), record(number, 1)];
        history.transactions.push(Transaction { writes: records.map(|record| record.write).to_vec(), outcome });
        history.writes.extend(records.map(|Finding { partition, offset, .. }| Write {
            writer: 0,
            partition,
            sent: Duration::ZERO,
            ended: Duration::ZERO,
            outcome: Outcome::Acknowledged(offset),
        }));
    }
    for partition in 0..2 {
        let numbers = (0..10).chain(readable_in.contains(&partition).then_some(LAST));
        history.reads.live.insert(partition, numbers.map(|number| record(number, partition)).collect());
    }
    let final_read = |topic: &str| FinalRead {
        topic: topic.to_owned(),
        records: history.reads.live.values().flatten().copied().collect(),
        ends: vec![PartitionEnd { high_watermark: 12, stable_offset: 12 }; 2],
        diverged: Vec::new(),
    };
    History { source: final_read("orders"), copy: final_read("orders-copy"), ..history }
}

fn live(history: &mut History, partition: i32) -> &mut Vec<Finding> {
    history.reads.live.get_mut(&partition).unwrap()
}

/// Asserts that exactly these are found, and that the report shows them. Returns the report.
#[track_caller]
fn assert_finds(history: &History, expected: &[(&str, usize)]) -> String {
    let verdict = TransactionVerdict::judge(history);
    let report = verdict.to_string();
    assert_eq!(Vec::from_iter(verdict.counts().filter(|&(_, count)| count > 0)), expected, "{report}");
    assert_eq!(verdict.is_clean(), expected.is_empty(), "{report}");
    assert!(verdict.counts().all(|(name, count)| report.contains(&format!("\n{name:<13}{count}"))), "{report}");
    report
}

#[test]
fn a_history_in_which_each_transaction_has_its_outcome_is_clean() {
    let report = assert_finds(&history(Committed, &[0, 1]), &[]);
    assert!(report.starts_with("transactions 11 committed, 1 aborted, 0 unknown\n"), "{report}");
    for outcome in [Aborted, Abandoned, Fenced] {
        let report = assert_finds(&history(outcome, &[]), &[]);
        assert!(report.starts_with("transactions 10 committed, 2 aborted, 0 unknown\n"), "{report}");
    }
}

#[test]
fn an_unknown_commit_may_go_either_way_but_wholly() {
    assert_finds(&history(Unknown, &[]), &[]);
    assert_finds(&history(Unknown, &[0, 1]), &[]);
    let report = assert_finds(&history(Unknown, &[0]), &[("torn", 1)]);
    let named = "  transaction 11: 1 of 2 records readable; the first that is missing is write 23, in partition 1\n";
    assert!(report.contains(named), "{report}");
}

#[test]
fn an_unknown_commit_that_a_reader_has_seen_must_stay() {
    let mut history = history(Unknown, &[]);
    live(&mut history, 0).push(record(LAST, 0));
    assert_finds(&history, &[("read wrong", 1)]);
}

#[test]
fn an_aborted_record_is_found_whichever_reader_got_it() {
    for outcome in [Aborted, Abandoned, Fenced] {
        let readers: [fn(&mut History); 3] = [
            |history| live(history, 1).push(record(LAST, 1)),
            |history| history.reads.differing.push([&history.reads.live[&1][..], &[record(LAST, 1)]].concat()),
            |history| history.source.records.push(record(LAST, 1)),
        ];
        for read in readers {
            let mut history = history(outcome, &[]);
            read(&mut history);
            let report = assert_finds(&history, &[("aborted read", 1)]);
            assert!(report.contains("aborted read 1\n  partition 1, offset 11: write 23\n"), "{report}");
        }
        assert_finds(&history(outcome, &[0, 1]), &[("aborted read", 2), ("copied wrong", 2)]);
    }
}

#[test]
fn a_committed_transaction_is_lost_if_it_is_absent_and_also_torn_if_a_part_is() {
    assert_finds(&history(Committed, &[]), &[("lost", 2)]);
    assert_finds(&history(Committed, &[1]), &[("lost", 1), ("torn", 1)]);
}

#[test]
fn an_acknowledged_commit_covers_a_record_whose_send_had_failed() {
    let mut history = history(Committed, &[0]);
    history.writes[record(LAST, 1).write as usize].outcome = Outcome::Failed;
    assert_finds(&history, &[("lost", 1), ("torn", 1)]);
}

#[test]
fn what_a_stuck_stable_offset_hides_is_neither_lost_nor_torn() {
    let mut history = history(Committed, &[0]);
    history.source.ends[1].stable_offset = 11;
    let report = assert_finds(&history, &[("stuck", 1)]);
    assert!(report.contains("  orders/1: the stable offset stays at 11, below the high watermark of 12\n"), "{report}");
}

#[test]
fn a_stuck_stable_offset_does_not_excuse_a_loss_below_it() {
    let mut history = history(Committed, &[0]);
    history.source.ends[1] = PartitionEnd { high_watermark: 20, stable_offset: 12 };
    assert_finds(&history, &[("lost", 1), ("torn", 1), ("stuck", 1)]);
}

#[test]
fn the_topic_of_the_copier_can_be_stuck_too() {
    let mut history = history(Committed, &[0, 1]);
    history.copy.records.pop();
    history.copy.ends[1].stable_offset = 11;
    assert!(assert_finds(&history, &[("stuck", 1)]).contains("  orders-copy/1: "));
}

#[test]
fn a_commit_that_succeeds_after_a_takeover_is_found() {
    assert!(assert_finds(&history(NotFenced, &[]), &[("not fenced", 1)]).contains("  transaction 11\n"));
}

#[test]
fn each_other_kind_of_damage_is_found_and_no_other() {
    const DIVERGENCE: Divergence = Divergence { partition: 0, broker: 2, offset: 3 };
    fn store(history: &mut History, write: u64) {
        let stored = Finding { write, partition: 1, offset: Some(12) };
        history.source.records.push(stored);
        live(history, 1).push(stored);
    }
    type Damage = fn(&mut History);
    let damages: [(&str, Damage); 11] = [
        ("copied twice", |history| history.copy.records.push(Finding { offset: Some(12), ..record(3, 1) })),
        ("not copied", |history| _ = history.copy.records.remove(3)),
        ("copied wrong", |history| history.copy.records.push(record(10, 1))),
        ("duplicated", |history| store(history, record(3, 1).write)),
        ("reordered", |history| history.writes[0].outcome = Outcome::Acknowledged(Some(7))),
        ("unexpected", |history| {
            store(history, UNREADABLE);
            history.copy.records.extend(history.source.records.last());
        }),
        ("not read", |history| _ = live(history, 0).remove(3)),
        ("read twice", |history| live(history, 0).push(record(LAST, 0))),
        ("read late", |history| live(history, 0).swap(3, 4)),
        ("diverged", |history| history.source.diverged.push(DIVERGENCE)),
        ("copy differs", |history| history.copy.diverged.push(DIVERGENCE)),
    ];
    for (name, damage) in damages {
        let mut history = history(Committed, &[0, 1]);
        damage(&mut history);
        assert_finds(&history, &[(name, 1)]);
    }
}

#[test]
fn a_run_with_too_little_progress_is_not_clean() {
    let slow = History { planned: 600, ..history(Committed, &[0, 1]) };
    let mut without_aborted_records = history(Committed, &[0, 1]);
    without_aborted_records.writes[20..22].iter_mut().for_each(|write| write.outcome = Outcome::Unknown);
    for (history, reason) in [
        (History::default(), "too few transactions committed; this run needs 10"),
        (slow, "too few transactions committed; this run needs 12"),
        (without_aborted_records, "no aborted record was stored, so none could be read"),
    ] {
        let verdict = TransactionVerdict::judge(&history);
        assert!(verdict.counts().all(|(_, count)| count == 0), "{verdict}");
        assert!(!verdict.is_clean() && verdict.to_string().ends_with(&format!("NOT CLEAN: {reason}")), "{verdict}");
    }
}
