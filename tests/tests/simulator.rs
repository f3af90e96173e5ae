//! A short run of the simulator.

use highwater_tests::simulator::{Tally, replay, run};

const SEEDS: u64 = 200;

#[test]
fn replication_keeps_its_promises_under_simulated_faults() {
    let mut tally = Tally::new();
    for seed in 0..SEEDS {
        let run = run(seed);
        assert!(run.violation.is_none(), "{run}");
        tally.extend(run.tally);
    }
    let hard_cases = [
        "elections of an eligible replica",
        "elections among unverified replicas",
        "elections with all storage new",
        "unclean elections",
        "reported losses",
        "truncations",
        "followers started afresh",
        "tombstones purged",
    ];
    for case in hard_cases {
        assert!(tally.contains_key(case), "the faults no longer lead to any {case}");
    }
}

#[test]
fn a_seed_always_plays_out_the_same_way() {
    for seed in 0..5 {
        assert_eq!(replay(seed), replay(seed));
        assert_eq!(run(seed).tally, replay(seed).tally, "the trace changes nothing");
    }
}
