//! Measures compaction: writes ten million distinct keys twice, compacts them, and checks what is left.
//!
//! `cargo run --release -p highwater-log --example compact -- [MIB_FOR_KEYS]`

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use highwater_log::{Log, LogManager, LogManagerOptions};
use highwater_metadata::settings::TopicSettings;
use highwater_metadata::{LeaderEpoch, Offset, PartitionId, Timestamp, TopicId};
use highwater_wire::batch::{self, BatchBuilder, Codec, Producer, ValidationConfig};

const KEYS: i64 = 10_000_000;
const BATCH_RECORDS: i64 = 500;
const NOW: Timestamp = Timestamp(1000);

fn main() -> Result<(), Box<dyn Error>> {
    let mebibytes: usize = std::env::args().nth(1).map_or(Ok(128), |argument| argument.parse())?;
    let directory = tempfile::tempdir()?;
    let settings = TopicSettings {
        compact: true,
        segment_bytes: 64 << 20,
        max_compaction_lag: Some(Duration::from_millis(1)),
        ..TopicSettings::default()
    };
    let id = PartitionId { topic: TopicId::default(), index: 0 };
    let storage = LogManager::new(highwater_env::os::host(), directory.path(), LogManagerOptions::default())?;
    let mut log = storage.create("keys", id, Arc::new(settings))?;
    for first in (0..2 * KEYS).step_by(BATCH_RECORDS as usize) {
        let mut builder = BatchBuilder::new();
        for offset in first..first + BATCH_RECORDS {
            builder.append(0, Some(format!("key-{:012}", offset % KEYS).as_bytes()), Some(&offset.to_be_bytes()), []);
        }
        let batch = batch::validate(builder.finish(Codec::None, Producer::NONE), &ValidationConfig::default())?;
        log.append_as_leader([batch], LeaderEpoch(0), NOW, &mut Vec::new())?;
    }

    let began = Instant::now();
    let size = log.size();
    let mut passes = 0;
    while let Some(job) = log.begin_clean(NOW, log.end(), log.end()) {
        let compacted = job.run(mebibytes << 20, &|_| true, &mut |mut rewrite| log.install(&mut rewrite))?;
        log.finish_clean(compacted.ok_or("the pass was cut short")?, NOW);
        if let Some(job) = log.begin_flush() {
            log.finish_flush(job.run()?);
        }
        passes += 1;
    }
    println!("{} MiB became {} MiB in {passes} passes and {:.0?}", size >> 20, log.size() >> 20, began.elapsed());
    check(&log)?;
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or("unknown");
    println!("peak memory of the process, with {mebibytes} MiB for keys: {}", peak.trim());
    Ok(())
}

/// Checks that only the second record of each key is left.
fn check(log: &Log) -> Result<(), Box<dyn Error>> {
    let mut from = Offset(0);
    let mut expected = KEYS..2 * KEYS;
    while let Some(slice) = log.read(from, log.end(), 1 << 20, true)? {
        for batch in batch::batches(&slice.read()?) {
            for record in batch?.payload(usize::MAX)?.records() {
                assert_eq!(Some(record?.offset), expected.next());
            }
        }
        from = slice.next_offset();
    }
    assert_eq!(expected.next(), None);
    Ok(())
}
