use super::*;

/// Three records of one key and one producer, which have been sent.
struct Fixture {
    records: Records,
    cursor: Cursor,
}

impl Fixture {
    fn new(cleanup: Cleanup, values: [Option<&[u8]>; 3], is_transactional: bool) -> Self {
        let partition = TopicPartition::new("t", 0);
        let mut records = Records::default();
        records.add_partition(partition.clone(), cleanup);
        let transaction = is_transactional.then(|| records.begin_transaction());
        for value in values {
            let (partition, value) = (partition.clone(), value.map(Vec::from));
            records.send(Sent { partition, key: vec![1], value, time: Duration::ZERO, producer: Some(1), transaction });
        }
        let isolation = IsolationLevel::ReadCommitted;
        Self { records, cursor: Cursor { reader: "reader".to_owned(), partition, isolation, next: Some(0) } }
    }

    fn acknowledged(cleanup: Cleanup, values: [Option<&[u8]>; 3], is_transactional: bool) -> Self {
        let mut fixture = Self::new(cleanup, values, is_transactional);
        (0..3).for_each(|id| fixture.records.acknowledge(id, id as i64).unwrap());
        fixture
    }

    fn read(&mut self, offset: i64, id: RecordId, now: Duration) -> Result<(), Violation> {
        self.records.read(&mut self.cursor, Read { offset, id: Some(id), key: Some(&[1]), value: VALUE }, now)
    }
}

const VALUE: Option<&[u8]> = Some(b"v");
const NOW: Duration = Duration::ZERO;

#[test]
fn a_record_that_is_changed_replaced_or_repeated_fails() {
    let fixture = || Fixture::acknowledged(Cleanup::None, [VALUE, VALUE, Some(b"other")], false);
    assert_eq!(fixture().read(2, 2, NOW).unwrap_err().check, "a record was changed");
    assert_eq!(fixture().read(0, 1, NOW).unwrap_err().check, "a record was replaced");
    assert_eq!(fixture().read(3, 1, NOW).unwrap_err().check, "a record was repeated");
}

#[test]
fn acknowledged_records_must_keep_the_order_of_sending() {
    let mut records = Fixture::new(Cleanup::None, [VALUE; 3], false).records;
    records.acknowledge(0, 1).unwrap();
    records.acknowledge(1, 0).unwrap();
    assert_eq!(records.check_log(&TopicPartition::new("t", 0)).unwrap_err().check, "records were reordered");
}

#[test]
fn a_reader_may_miss_only_what_clean_up_can_have_removed() {
    let passes = |cleanup, now| {
        let mut fixture = Fixture::acknowledged(cleanup, [VALUE; 3], false);
        fixture.read(2, 2, now).unwrap();
        fixture.records.check_log(&TopicPartition::new("t", 0)).is_ok()
    };
    assert!(!passes(Cleanup::None, RETENTION));
    assert!(!passes(Cleanup::Retention, RETENTION / 2));
    assert!(passes(Cleanup::Retention, RETENTION));
    assert!(passes(Cleanup::Compaction, NOW));

    let mut fixture = Fixture::acknowledged(Cleanup::Compaction, [VALUE; 3], false);
    fixture.records.pass_over(&fixture.cursor, 3, NOW);
    assert_eq!(fixture.records.check_log(&TopicPartition::new("t", 0)).unwrap_err().check, "a record was lost");
}

#[test]
fn a_value_must_not_outlive_its_tombstone() {
    let Fixture { records, cursor } = Fixture::acknowledged(Cleanup::Compaction, [VALUE, VALUE, None], false);
    assert!(records.check_deleted_keys(&cursor.partition, &[2]).is_ok());
    assert!(records.check_deleted_keys(&cursor.partition, &[1]).is_err());
}

#[test]
fn a_transaction_is_read_only_after_its_commit_and_then_whole() {
    let fixture = || Fixture::acknowledged(Cleanup::None, [VALUE; 3], true);
    assert_eq!(fixture().read(0, 0, NOW).unwrap_err().check, "an aborted read");

    let mut torn = fixture();
    torn.records.advance_transaction(0, Transaction::CommitRequested).unwrap();
    torn.read(1, 1, NOW).unwrap();
    assert_eq!(torn.records.check_log(&TopicPartition::new("t", 0)).unwrap_err().check, "a record was lost");
    assert!(torn.records.advance_transaction(0, Transaction::Aborted).is_err());
}
