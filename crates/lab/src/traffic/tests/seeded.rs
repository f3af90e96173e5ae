//! Random producers under random faults. The model knows which record is which, and the verdict has to work that out.

use std::collections::{BTreeSet, VecDeque};

use fastrand::Rng;

use super::*;

const SEEDS: u64 = 150;
const KINDS: [FindingKind; 4] =
    [FindingKind::Lost, FindingKind::Duplicated, FindingKind::Reordered, FindingKind::Refused];

/// What a producer does with a record that has failed.
#[derive(Clone, Copy, Debug, PartialEq)]
enum OnFailure {
    Retry,
    /// It sends it again with a new timestamp.
    Resend,
    GiveUp,
}

/// Plays a producer whose values repeat after `values` records. Returns the true count and the reported count of each
/// of [`KINDS`].
fn play(seed: u64, on_failure: OnFailure, values: u64) -> [(u64, u64); 4] {
    let mut random = Rng::with_seed(seed);
    let mut model = Model { codec: [Codec::None, Codec::Lz4][random.usize(..2)], ..Model::new() };
    let (in_flight, batch_size, pace) = (random.usize(1..4), random.usize(1..6), random.i64(2..5));
    let (mut created, mut clock) = (0, 0);
    // Each record is its number and its timestamp.
    let mut queue: VecDeque<(u64, i64)> = VecDeque::new();
    let (mut log, mut acknowledged) = (Vec::new(), BTreeSet::new());
    while created < 100 || !queue.is_empty() {
        while created < 100 && queue.len() < in_flight * batch_size {
            clock += random.i64(0..=pace) / 2;
            queue.push_back((created, clock));
            created += 1;
        }
        let mut failed = Vec::new();
        let connection = model.connection;
        for _ in 0..in_flight {
            let batch = Vec::from_iter(queue.drain(..random.usize(1..=batch_size).min(queue.len())));
            if batch.is_empty() {
                break;
            }
            let is_closed = model.connection != connection;
            let fate = match random.u8(..25) {
                number if is_closed => [Fate::ReplyLost, Fate::RequestLost][usize::from(number % 2)],
                0 => Fate::ReplyLost,
                1 => Fate::RequestLost,
                2 => Fate::TimedOut,
                3 => Fate::Refused(ResponseError::NotLeaderOrFollower),
                4 => Fate::Truncated,
                _ => Fate::Acknowledged,
            };
            model.connection = connection;
            model.write(&Vec::from_iter(batch.iter().map(|&(number, at)| (at, (number % values).to_string()))), fate);
            let numbers = batch.iter().map(|&(number, _)| number);
            if matches!(fate, Fate::Acknowledged | Fate::ReplyLost | Fate::TimedOut) {
                log.extend(numbers.clone());
            }
            match fate {
                Fate::Acknowledged | Fate::Truncated => acknowledged.extend(numbers),
                _ => failed.extend(batch),
            }
        }
        for (number, at) in failed.into_iter().rev().filter(|_| on_failure != OnFailure::GiveUp) {
            clock += i64::from(on_failure == OnFailure::Resend);
            queue.push_front((number, if on_failure == OnFailure::Resend { clock } else { at }));
        }
    }

    let mut stored = BTreeSet::new();
    let reordered = log.iter().filter(|&&number| stored.insert(number) && stored.last() > Some(&number)).count();
    let lost = acknowledged.difference(&stored).count();
    let truth = [lost, log.len() - stored.len(), reordered, 100 - acknowledged.union(&stored).count()];
    let findings = model.findings();
    let reported = |kind| findings.iter().filter(|found| found.0 == kind).map(|found| found.1).sum();
    std::array::from_fn(|index| (truth[index] as u64, reported(KINDS[index])))
}

#[test]
fn with_distinct_records_the_verdict_is_the_truth() {
    let mut totals = [0; 4];
    let mut missed = 0;
    for seed in 0..SEEDS {
        for on_failure in [OnFailure::Retry, OnFailure::Resend, OnFailure::GiveUp] {
            for (index, (truth, reported)) in play(seed, on_failure, u64::MAX).into_iter().enumerate() {
                // Of two equal batches that both failed, it cannot always be known which one overtook a record.
                let is_right = reported == truth || (KINDS[index] == FindingKind::Reordered && reported < truth);
                assert!(is_right, "{reported} {}, not {truth}, with seed {seed} and {on_failure:?}", KINDS[index]);
                missed += truth - reported;
                totals[index] += truth;
            }
        }
    }
    assert!(totals.iter().all(|&total| total > SEEDS), "some kind hardly happens: {totals:?}");
    assert!(missed * 100 < totals[2], "{missed} of {} reordered records were missed", totals[2]);
}

#[test]
fn with_equal_records_the_verdict_never_says_more_than_the_truth() {
    let mut duplicates = 0;
    for seed in 0..SEEDS {
        for on_failure in [OnFailure::Retry, OnFailure::Resend, OnFailure::GiveUp] {
            let values = [1, 2, 7][seed as usize % 3];
            let counts = play(seed, on_failure, values);
            // A lost retry whose first copy is in the log cannot always be told from a lost record.
            for (kind, (truth, reported)) in
                KINDS.into_iter().zip(counts).skip(usize::from(on_failure != OnFailure::GiveUp))
            {
                assert!(reported <= truth, "{reported} {kind}, not {truth}, with seed {seed} and {on_failure:?}");
            }
            duplicates += counts[1].1;
        }
    }
    assert!(duplicates > SEEDS, "retries of equal records are hardly found");
}
