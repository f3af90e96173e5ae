use super::super::consumers::{Commit, Fetched};
use super::FindingKind::Skipped;
use super::*;

/// Returns a model with 100 records, in batches of ten, whose client has joined a group without an offset.
fn member() -> Model {
    let mut model = Model::new();
    for first in (0..100).step_by(10) {
        model.write(&Vec::from_iter((first..first + 10).map(|number| (number, "a"))), Fate::Acknowledged);
    }
    model.read_offset(None);
    model
}

impl Model {
    fn read_offset(&mut self, offset: Option<i64>) {
        let request = self.request();
        self.observations.consumers.read_offset(&request, &"billing".into(), &partition(), offset);
    }

    fn fetch(&mut self, offset: i64, fetched: Fetched) {
        let request = self.request();
        self.observations.consumers.fetch(&request, &partition(), offset, fetched);
    }

    fn commit(&mut self, offset: i64) {
        self.commit_as(offset, true, true);
    }

    fn commit_as(&mut self, offset: i64, is_from_consumer: bool, is_fetching: bool) {
        let (request, group) = (self.request(), Arc::from("billing"));
        let consumers = &mut self.observations.consumers;
        consumers.join(&request.client.id, &group, is_from_consumer);
        consumers.commit(Commit { request, group, partition: partition(), offset, is_from_consumer }, |_| is_fetching);
    }
}

#[test]
fn a_commit_skips_what_the_group_does_not_fetch_later() {
    let mut model = member();
    model.fetch(0, Fetched::Until(20));
    model.commit(20);
    assert_eq!(model.findings(), []);
    model.commit(50);
    assert_eq!(model.findings(), [(Skipped, 30, vec![(20, 49)])]);
    model.fetch(20, Fetched::Until(30));
    model.read_offset(Some(50));
    model.fetch(50, Fetched::Until(60));
    model.commit(60);
    assert_eq!(model.findings(), [(Skipped, 20, vec![(30, 49)])]);

    model.client.id = "auditor".into();
    model.fetch(0, Fetched::Until(100));
    assert_eq!(model.findings(), [(Skipped, 20, vec![(30, 49)])]);
}

#[test]
fn starting_at_the_end_and_seeking_skip_nothing() {
    let mut model = member();
    model.commit(30);
    model.fetch(30, Fetched::Until(40));
    model.fetch(60, Fetched::Until(70));
    model.commit(70);
    model.commit(100);
    model.fetch(100, Fetched::Nothing);
    model.commit(10);
    assert_eq!(model.findings(), []);
}

#[test]
fn an_earlier_reader_with_the_same_client_id_does_not_accuse_a_new_group() {
    let mut model = member();
    model.fetch(0, Fetched::Until(10));
    model.read_offset(Some(10));
    model.read_offset(None);
    model.commit(100);
    assert_eq!(model.findings(), []);
}

#[test]
fn a_member_may_commit_what_another_fetched() {
    let mut model = member();
    model.fetch(0, Fetched::Until(50));
    model.client.id = "second".into();
    model.read_offset(None);
    model.fetch(0, Fetched::Until(10));
    model.commit(50);
    assert_eq!(model.findings(), []);
}

#[test]
fn a_commit_without_a_generation_is_judged_only_from_a_consumer_that_is_fetching() {
    for (has_members, is_fetching) in [(false, false), (true, false), (true, true), (false, true)] {
        let mut model = member();
        model.fetch(0, Fetched::Until(10));
        model.commit_as(10, has_members, true);
        model.commit_as(100, false, is_fetching);
        assert_eq!(model.findings().len(), usize::from(is_fetching && !has_members));
    }
}

#[test]
fn markers_aborted_records_and_removed_records_are_not_skipped() {
    let mut model = member();
    model.fetch(0, Fetched::Until(10));
    model.log_start = 100;
    (model.producer, model.is_transactional) = (Producer { id: 1, epoch: 0, base_sequence: 0 }, true);
    model.write(&[(1, "b")], Fate::Acknowledged);
    model.end_transaction(false, true);
    model.commit(104);
    assert_eq!(model.findings(), []);
    model.write(&[(2, "c")], Fate::Acknowledged);
    model.end_transaction(true, true);
    assert_eq!(model.findings(), [(Skipped, 1, vec![(102, 102)])]);
}

#[test]
fn a_reset_to_the_latest_offset_skips_what_is_left_and_one_to_the_earliest_does_not() {
    for reset_to in [40, 90] {
        let mut model = member();
        model.log_start = 40;
        model.read_offset(Some(10));
        model.fetch(10, Fetched::OutOfRange);
        model.fetch(reset_to, Fetched::Until(100));
        model.commit(100);
        assert_eq!(model.findings(), Vec::from_iter((reset_to == 90).then(|| (Skipped, 50, vec![(40, 89)]))));
        assert!(model.judge().findings.iter().all(|finding| finding.advice.contains("auto.offset.reset=earliest")));
    }
}

#[test]
fn no_commit_is_judged_once_there_are_too_many_readers_to_remember() {
    let mut model = member();
    model.fetch(0, Fetched::Until(10));
    model.commit(50);
    for number in 0..2000 {
        model.client.id = format!("{number:030000}").into();
        model.fetch(0, Fetched::Nothing);
    }
    let verdict = model.judge();
    assert!(verdict.is_clean() && verdict.gaps[0].starts_with("No commit was judged"), "{verdict}");
}
