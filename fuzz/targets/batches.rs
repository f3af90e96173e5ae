//! Record batches, transaction markers and the compression codecs.
//!
//! The input is a byte of options, and a batch. Its length and checksum are put right, so that its records are reached.

#![no_main]

use bytes::{Bytes, BytesMut};
use highwater_fuzz::{Hints, hints, reseal, within};
use highwater_wire::batch::{
    self, Batch, BatchBuilder, Codec, HEADER_BYTES, Marker, Producer, Record, ValidationConfig,
};

const LIMIT: usize = 256 << 10;
/// What a codec may need for its blocks and its window.
const CODEC_BYTES: usize = 20 << 20;
const FLAGS: usize = 22;

// The options.
const AS_IT_IS: u8 = 1;
const COMPRESS: u8 = 2;
const KEYS_REQUIRED: u8 = 4;
const LOG_APPEND_TIME: u8 = 8;
const TIME_LIMITS: u8 = 16;

hints!({
    let seeds = Codec::ALL.into_iter().flat_map(|codec| {
        let mut builder = BatchBuilder::new();
        builder.append(100, Some(b"key"), Some(b"value"), [(&b"a"[..], Some(&b"b"[..])), (b"", None)]);
        builder.append(50, Some(b""), None, []);
        let mut large = builder.clone();
        large.append(300, None, Some(&[7; 70_000]), []);
        let mut plain = builder.clone().finish(Codec::None, Producer { id: 1, epoch: 0, base_sequence: 0 });
        plain[FLAGS] = codec as u8;
        let [small, large] = [builder, large].map(|builder| builder.finish(codec, Producer::NONE));
        [(0, small), (0, large), (COMPRESS, plain)].map(|(options, batch)| [&[options], &batch[..]].concat())
    });
    let markers = [(true, None), (false, Some(5))].map(|(committed, first_offset)| {
        let marker = Marker { producer_id: 1, producer_epoch: 2, committed, coordinator_epoch: 3, first_offset };
        [&[0], marker.encode(100, None).batch().bytes()].concat()
    });
    let words: [&[u8]; 7] = [
        b"\x82SNAPPY\0",
        b"\x1f\x8b\x08",
        b"\x04\x22\x4d\x18",
        b"\x28\xb5\x2f\xfd",
        b"\x50\x2a\x4d\x18\0\0\0\0",
        b"\xfe\xff\xff\xff\x0f",
        b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
    ];
    Hints::new(seeds.chain(markers), words)
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&options, batch)) = data.split_first() else { return };
    let batch = prepare(batch, options);
    let mut walk = batch::batches(&batch);
    let walked: usize = walk.by_ref().flatten().map(|batch| batch.size()).sum();
    assert_eq!(walked + walk.rest().len(), batch.len());

    let leeway = if options & TIME_LIMITS == 0 { i64::MAX } else { 100 };
    let rules = ValidationConfig {
        max_decompressed_bytes: LIMIT,
        keys_required: options & KEYS_REQUIRED != 0,
        log_append_time: options & LOG_APPEND_TIME != 0,
        now: 100,
        timestamp_before_max_ms: leeway,
        timestamp_after_max_ms: leeway,
        ..ValidationConfig::default()
    };
    let sent = BytesMut::from(&batch[..]);
    let verdict = within(CODEC_BYTES, || batch::validate(sent, &rules));
    let records = within(CODEC_BYTES + 128 * LIMIT, || read(&batch));
    if let Some(marker) = within(CODEC_BYTES, || Marker::parse(Batch::parse(&batch).ok()?)) {
        assert!(verdict.is_err(), "a client may not write a marker");
        check_marker(marker);
    }
    match verdict {
        Ok(valid) => check_stored(&valid.stamp(0, 3), records.expect("what is accepted can be read"), &rules),
        // The leader's check and a consumer's reader agree on what is well-formed.
        Err(error @ (batch::BatchError::Record(_) | batch::BatchError::Surplus(_))) => {
            assert!(records.is_err(), "{error}");
        }
        Err(_) => {}
    }
});

fn prepare(batch: &[u8], options: u8) -> Bytes {
    let mut batch = batch.to_vec();
    if batch.len() >= HEADER_BYTES && options & AS_IT_IS == 0 {
        if let Some(codec) = Codec::from_id(batch[FLAGS] & 7).filter(|_| options & COMPRESS != 0) {
            let records = batch.split_off(HEADER_BYTES);
            codec.compress(&records, &mut batch);
            assert_eq!(codec.decompress(&batch[HEADER_BYTES..], LIMIT), Ok(records));
        }
        let length = batch.len() as u32 - 12;
        batch[8..12].copy_from_slice(&length.to_be_bytes());
        reseal(&mut batch);
    }
    batch.into()
}

fn read(batch: &Bytes) -> Result<Vec<Record>, batch::BatchError> {
    batch::records(batch, LIMIT)?.collect()
}

/// A marker means the same when it is written again, as compaction does to give it a delete horizon.
fn check_marker(marker: Marker) {
    for delete_horizon in [None, Some(1 << 40)] {
        let written = marker.encode(100, delete_horizon);
        assert!(written.batch().size() <= batch::MAX_MARKER_BYTES);
        assert_eq!(Marker::parse(written.batch()), Some(marker));
    }
}

/// An accepted batch keeps its records and obeys the rules, and so does what compaction leaves of it.
fn check_stored(stored: &Bytes, mut sent: Vec<Record>, rules: &ValidationConfig) {
    let batch = Batch::parse(stored).unwrap();
    batch.verify_crc().unwrap();
    if rules.log_append_time {
        sent.iter_mut().for_each(|record| record.timestamp = rules.now);
    }
    assert_eq!(read(stored).unwrap(), sent);
    assert!(sent.iter().map(|record| record.offset).eq(0..batch.next_offset()));
    assert_eq!(sent.iter().map(|record| record.timestamp).fold(-1, i64::max), batch.max_timestamp());
    assert!(!rules.keys_required || sent.iter().all(|record| record.key.is_some()));

    let thinned = batch::retain(batch, LIMIT, |record| record.offset % 2 == 1).unwrap().unwrap();
    Batch::parse(&thinned).unwrap().verify_crc().unwrap();
    sent.retain(|record| record.offset % 2 == 1);
    assert_eq!(read(&thinned.into()).unwrap(), sent);
}
