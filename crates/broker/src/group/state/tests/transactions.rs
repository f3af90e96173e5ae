//! Offsets that are committed in transactions.

use highwater_metadata::ProducerId;

use super::*;

impl Rig {
    fn commit_in(&mut self, producer: i64, connection: ConnectionId, client: &Client, offset: i64) -> GroupResult {
        let producer = ProducerIdAndEpoch { id: ProducerId(producer), epoch: 0 };
        let transaction = Some(CommitTransaction { producer, connection, verification: None });
        self.ask(GroupRequest::Commit(Commit { transaction, ..client.commit_fields("a", offset) }))
    }

    fn pend(&mut self, producer: i64, offset: i64) {
        assert_eq!(self.commit_in(producer, AFTER_FAILOVER, &Client::new(), offset), each([Ok(())]));
    }

    fn end(&mut self, producer_id: i64, committed: bool) {
        let marker = Marker { producer_id, producer_epoch: 0, committed, coordinator_epoch: 0, first_offset: None };
        self.log.push(marker.encode(0, None).stamp(0, 0));
        self.manager.handle_marker(&marker);
        self.run();
    }

    /// Returns the offset, which a coordinator that loads the log must agree on.
    fn lasting_offset(&mut self) -> Option<i64> {
        let before = (self.offset("a"), self.fetch("a", true), self.manager.usage());
        self.fail_over();
        assert_eq!((self.offset("a"), self.fetch("a", true), self.manager.usage()), before);
        before.0
    }
}

#[test]
fn a_pending_offset_is_unstable_until_its_marker_applies_or_drops_it() {
    let mut rig = Rig::new(&[]);
    for (offset, committed, expected) in [(3, false, None), (5, true, Some(5)), (7, false, Some(5))] {
        let before = rig.offset("a");
        rig.pend(1, offset);
        assert_eq!((rig.lasting_offset(), rig.fetch("a", true)), (before, Err(UnstableOffsetCommit)));
        rig.end(2, true);
        assert_eq!(rig.fetch("a", true), Err(UnstableOffsetCommit));
        rig.end(1, committed);
        assert_eq!(rig.lasting_offset(), expected);
        assert!(rig.fetch("a", true).is_ok());
    }
}

#[test]
fn the_later_record_wins_whichever_takes_effect_last() {
    let mut rig = Rig::new(&[]);
    rig.pend(1, 3);
    rig.commit(&Client::new(), "a", 8).unwrap();
    rig.end(1, true);
    assert_eq!(rig.lasting_offset(), Some(8));

    for (first_marker, later_commits, expected) in [(1, true, 20), (2, true, 20), (2, false, 10)] {
        rig.pend(1, 10);
        rig.pend(2, 20);
        for producer in [first_marker, 3 - first_marker] {
            rig.end(producer, producer == 1 || later_commits);
        }
        assert_eq!(rig.lasting_offset(), Some(expected));
    }
}

#[test]
fn a_group_with_a_pending_offset_does_not_expire_and_an_abort_leaves_nothing() {
    let mut rig = Rig::new(&[]);
    rig.commit(&Client::new(), "a", 1).unwrap();
    rig.pend(1, 2);
    rig.pass(30 * MINUTE);
    assert_eq!(rig.offset("a"), Some(1));
    rig.end(1, false);
    rig.pass(2 * MINUTE);
    assert_eq!((rig.lasting_offset(), rig.manager.usage()), (None, MemoryUsage::default()));
}

#[test]
fn a_member_is_checked_only_if_the_commit_names_one() {
    let mut rig = Rig::new(&[]);
    let [mut member] = rig.form([Client::new()]);
    rig.pend(1, 1);
    assert_eq!(rig.commit_in(1, AFTER_FAILOVER, &member, 2), each([Ok(())]));
    member.generation += 1;
    assert_eq!(rig.commit_in(1, AFTER_FAILOVER, &member, 3), Err(IllegalGeneration));
    rig.end(1, true);
    assert_eq!(rig.offset("a"), Some(2));
}

#[test]
fn a_commit_on_an_abandoned_connection_has_no_effect_even_after_a_failover() {
    let mut rig = Rig::new(&[]);
    let abandoned = Ok(GroupResponse::AbandonedConnection);
    assert_eq!(rig.commit_in(1, ConnectionId(5), &Client::new(), 1), each([Ok(())]));
    assert_eq!(rig.commit_in(1, ConnectionId(4), &Client::new(), 2), abandoned);
    rig.fail_over();
    assert_eq!(rig.commit_in(1, ConnectionId(6), &Client::new(), 3), abandoned);
    assert_eq!(rig.commit_in(2, ConnectionId(6), &Client::new(), 4), each([Ok(())]));
    rig.end(1, true);
    assert_eq!(rig.offset("a"), Some(1));
}
