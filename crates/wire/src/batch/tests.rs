use bytes::{Bytes, BytesMut};
use kafka_protocol::ResponseError;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::header::{at, flag, put, seal};
use super::*;
use crate::compression::DecompressError;

const LIMIT: usize = 1 << 20;

/// Three records with the keys a, b and c, and the timestamps 100, 300 and 200.
fn sample(codec: Codec) -> BytesMut {
    let mut builder = BatchBuilder::new();
    for (key, timestamp) in [(b"a", 100), (b"b", 300), (b"c", 200)] {
        builder.append(timestamp, Some(key), Some(&[7; 200]), []);
    }
    builder.finish(codec, Producer { id: 5, epoch: 1, base_sequence: 9 })
}

fn edited(edit: impl FnOnce(&mut BytesMut)) -> BytesMut {
    let mut batch = sample(Codec::None);
    edit(&mut batch);
    seal(&mut batch);
    batch
}

fn read(batch: &Bytes) -> Vec<Record> {
    Batch::parse(batch).unwrap().verify_crc().unwrap();
    records(batch, LIMIT).unwrap().map(Result::unwrap).collect()
}

#[test]
fn a_refusal_names_the_first_thousand_records_at_fault() {
    let rules = ValidationConfig { keys_required: true, timestamp_after_max_ms: 10, ..ValidationConfig::default() };
    let refusal = |records: &[(i64, Option<&[u8]>)]| {
        let mut builder = BatchBuilder::new();
        records.iter().for_each(|(timestamp, key)| builder.append(*timestamp, *key, None, []));
        let error = validate(builder.finish(Codec::None, Producer::NONE), &rules).unwrap_err();
        (error.code(), error.record_faults().map(|(index, _)| index).collect::<Vec<_>>())
    };
    let sound = (1, Some(&b"k"[..]));
    let keyless = (1, None);
    let early = (99, Some(&b"k"[..]));
    assert_eq!(refusal(&[sound, keyless]), (ResponseError::InvalidRecord, vec![1]));
    assert_eq!(refusal(&[keyless, sound, early]), (ResponseError::InvalidTimestamp, vec![0, 2]));
    assert_eq!(refusal(&[keyless; 5000]), (ResponseError::InvalidRecord, (0..1000).collect()));
}

#[test]
fn each_kind_of_bad_batch_gets_kafkas_error() {
    use ResponseError::{CorruptMessage, InvalidRecord, InvalidTimestamp, MessageTooLarge, UnsupportedCompressionType};
    let good = sample(Codec::None);
    let count = |count: i32| {
        edited(|batch| {
            put(batch, at::RECORD_COUNT, count.to_be_bytes());
            put(batch, at::LAST_OFFSET_DELTA, (count - 1).to_be_bytes());
        })
    };
    let mut flipped = good.clone();
    flipped[100] ^= 1;
    let mut keyless = BatchBuilder::new();
    keyless.append(1, None, None, []);
    let any = ValidationConfig::default();
    let cases = [
        (BytesMut::new(), any, InvalidRecord),
        (good[..100].into(), any, CorruptMessage),
        (good.repeat(2)[..].into(), any, InvalidRecord),
        (flipped, any, CorruptMessage),
        (good.clone(), ValidationConfig { max_bytes: good.len() - 1, ..any }, MessageTooLarge),
        (edited(|batch| batch[at::MAGIC] = 1), any, InvalidRecord),
        (edited(|batch| batch[7] = 1), any, InvalidRecord),
        (edited(|batch| batch[at::FLAGS] = flag::CONTROL), any, InvalidRecord),
        (
            edited(|batch| {
                batch[at::FLAGS] = flag::TRANSACTIONAL;
                batch[at::PRODUCER_ID] = 0xff;
            }),
            any,
            InvalidRecord,
        ),
        (edited(|batch| batch[at::FLAGS] = flag::LOG_APPEND_TIME), any, InvalidTimestamp),
        (edited(|batch| batch[at::FLAGS] = 7), any, UnsupportedCompressionType),
        (edited(|batch| batch[at::FLAGS] = Codec::Gzip as u8), any, InvalidRecord),
        (edited(|batch| batch[at::BASE_SEQUENCE] = 0xff), any, InvalidRecord),
        (edited(|batch| batch[HEADER_BYTES + 4] = 2), any, InvalidRecord),
        (count(0), any, InvalidRecord),
        (count(2), any, InvalidRecord),
        (count(i32::MAX), any, InvalidRecord),
        (keyless.finish(Codec::Lz4, Producer::NONE), ValidationConfig { keys_required: true, ..any }, InvalidRecord),
        (sample(Codec::Zstd), ValidationConfig { zstd_allowed: false, ..any }, UnsupportedCompressionType),
        (good.clone(), ValidationConfig { now: 200, timestamp_before_max_ms: 99, ..any }, InvalidTimestamp),
        (good.clone(), ValidationConfig { now: 200, timestamp_after_max_ms: 99, ..any }, InvalidTimestamp),
    ];
    for (index, (batch, rules, code)) in cases.into_iter().enumerate() {
        assert_eq!(validate(batch, &rules).map(drop).map_err(|error| error.code()), Err(code), "case {index}");
    }
    validate(good, &ValidationConfig { now: 200, timestamp_before_max_ms: 100, timestamp_after_max_ms: 100, ..any })
        .unwrap();
}

#[test]
fn decompression_stops_at_the_limit() {
    let size = sample(Codec::None).len() - HEADER_BYTES;
    for codec in &Codec::ALL[1..] {
        let within = |limit| {
            validate(sample(*codec), &ValidationConfig { max_decompressed_bytes: limit, ..ValidationConfig::default() })
        };
        assert_eq!(within(size - 1).unwrap_err().code(), ResponseError::MessageTooLarge, "{codec}");
        within(size).unwrap();
    }
}

/// Returns a zstd frame of so many blocks of 128 KiB, as a stream writes it: with a window, and without its size.
fn zstd_zeros(window_log: u8, blocks: usize) -> Vec<u8> {
    [&[0x28, 0xb5, 0x2f, 0xfd, 0, (window_log - 10) << 3], &[2, 0, 0x10, 0].repeat(blocks)[..], &[1, 0, 0]].concat()
}

#[test]
fn a_bomb_takes_no_memory_but_the_buffer_that_it_is_given() {
    let zeros = vec![0; 2 * LIMIT];
    let mut bombs = vec![(Codec::Zstd, zstd_zeros(27, 1000)), (Codec::Zstd, zstd_zeros(17, 1).repeat(1000))];
    bombs.push((Codec::Snappy, snap::raw::Encoder::new().compress_vec(&zeros).unwrap()));
    for codec in &Codec::ALL[1..] {
        let mut bomb = Vec::new();
        codec.compress(&zeros, &mut bomb);
        bombs.push((*codec, bomb));
    }
    let mut scratch = Vec::with_capacity(LIMIT + 1);
    for (codec, bomb) in bombs {
        let peak = allocation_counter::measure(|| {
            assert_eq!(
                codec.decompress_into(&bomb, LIMIT, &mut scratch),
                Err(DecompressError::TooLarge { limit: LIMIT })
            );
        });
        assert!(peak.bytes_max < 200_000, "{codec} took {} bytes", peak.bytes_max);
    }
}

#[test]
fn zstd_is_read_whatever_it_declares_unless_consumers_would_refuse_it() {
    let two_frames = [zstd_zeros(27, 7), zstd::bulk::compress(&[0; 128 << 10], 1).unwrap()].concat();
    assert!(Codec::Zstd.decompress(&two_frames, LIMIT).unwrap() == [0; LIMIT]);
    assert_eq!(Codec::Zstd.decompress(&two_frames, LIMIT - 1), Err(DecompressError::TooLarge { limit: LIMIT - 1 }));
    let problem = |frames: &[u8]| Codec::Zstd.decompress(frames, usize::MAX).unwrap_err().to_string();
    assert!(problem(&[zstd_zeros(17, 1), zstd_zeros(28, 1)].concat()).contains("window of more than 128 MiB"));
    let boast = [&[0x28, 0xb5, 0x2f, 0xfd, 0xe0][..], &(1_u64 << 50).to_le_bytes(), &[1, 0, 0]].concat();
    assert!(problem(&boast).contains("declares more than it can hold"));
    assert!(problem(&two_frames[..two_frames.len() - 1]).contains("not valid zstd"));
}

#[test]
fn snappy_is_read_without_framing_too() {
    let raw = snap::raw::Encoder::new().compress_vec(&[0; 100_000]).unwrap();
    assert_eq!(Codec::Snappy.decompress(&raw, LIMIT).unwrap(), [0; 100_000]);
}

#[test]
fn a_wrong_max_timestamp_is_corrected() {
    let batch = edited(|batch| put(batch, at::MAX_TIMESTAMP, 200_i64.to_be_bytes()));
    assert_eq!(validate(batch, &ValidationConfig::default()).unwrap().stamp(0, -1), sample(Codec::None));
}

#[test]
fn log_append_time_replaces_every_timestamp() {
    let rules = ValidationConfig {
        log_append_time: true,
        now: 5000,
        timestamp_before_max_ms: 1,
        ..ValidationConfig::default()
    };
    let batch = validate(sample(Codec::Gzip), &rules).unwrap().stamp(0, 0);
    assert_eq!(read(&batch).iter().map(|record| record.timestamp).collect::<Vec<_>>(), [5000; 3]);
}

#[test]
fn a_recompressed_batch_is_the_one_that_its_producer_would_have_sent_in_that_codec() {
    let transactional = |codec| {
        let mut batch = sample(codec);
        batch[at::FLAGS] |= flag::TRANSACTIONAL;
        seal(&mut batch);
        batch
    };
    for (codec, level) in Codec::ALL.into_iter().zip([0, -1, 0, 9, 3]) {
        let rules = ValidationConfig { compression: Some(Compression::new(codec, level)), ..Default::default() };
        for sent in Codec::ALL {
            let stored = validate(transactional(sent), &rules).unwrap().stamp(0, -1);
            assert_eq!(stored, transactional(codec), "{sent} to {codec}");
        }
    }
}

#[test]
fn a_higher_level_stores_the_same_records_in_fewer_bytes() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut builder = BatchBuilder::new();
    for _ in 0..2000 {
        let words = (0..10).map(|_| ["order ", "paid ", "shipped ", "customer ", "returned "][random.usize(..5)]);
        builder.append(100, None, Some(words.collect::<String>().as_bytes()), []);
    }
    let sent = builder.finish(Codec::None, Producer::NONE);
    let levels = [(Codec::Gzip, 1, 9), (Codec::Lz4, 9, 17), (Codec::Lz4, 1, 8), (Codec::Zstd, -131_072, 22)];
    for (codec, low, high) in levels {
        let [low, high] = [low, high].map(|level| {
            let rules = ValidationConfig { compression: Some(Compression::new(codec, level)), ..Default::default() };
            let stored = validate(sent.clone(), &rules).unwrap().stamp(0, -1);
            assert_eq!(Header::parse(&stored).unwrap().codec(), Ok(codec));
            assert!(read(&stored) == read(&sent.clone().freeze()), "{codec} {level}");
            stored.len()
        });
        assert!(high < low, "{codec}: {high} bytes against {low}");
    }
}

#[test]
fn the_size_limit_holds_before_and_after_recompression() {
    let size = sample(Codec::None).len();
    let stored_as = |sent, codec, max_bytes| {
        let rules = ValidationConfig { compression: Some(Compression::new(codec, 3)), max_bytes, ..Default::default() };
        validate(sample(sent), &rules).map(|batch| batch.header().size())
    };
    assert_eq!(stored_as(Codec::Zstd, Codec::None, size), Ok(size));
    let limit = size - 1;
    assert_eq!(stored_as(Codec::Zstd, Codec::None, limit), Err(BatchError::TooLargeRecompressed { size, limit }));
    assert_eq!(stored_as(Codec::None, Codec::Zstd, limit), Err(BatchError::TooLarge { size, limit }));
    let error = stored_as(Codec::Zstd, Codec::Snappy, sample(Codec::Zstd).len()).unwrap_err();
    assert_eq!(error.code(), ResponseError::MessageTooLarge);
}

#[test]
fn a_cut_off_batch_is_told_from_a_malformed_one() {
    let mut two = sample(Codec::None).repeat(2);
    let size = two.len() / 2;
    let mut cut = batches(&two[..size + 70]);
    assert_eq!(cut.by_ref().map(|batch| batch.is_ok()).collect::<Vec<_>>(), [true]);
    assert_eq!(cut.rest().len(), 70);
    two[size + at::LENGTH] = 0xff;
    assert_eq!(batches(&two).map(|batch| batch.is_ok()).collect::<Vec<_>>(), [true, false]);
}

#[test]
fn retained_records_keep_their_offsets_and_the_batch_its_range() {
    for codec in Codec::ALL {
        let whole = validate(sample(codec), &ValidationConfig::default()).unwrap().stamp(40, 3);
        let batch = Batch::parse(&whole).unwrap();
        assert_eq!(retain(batch, LIMIT, |_| true), Ok(None));
        for (key, left) in [(b"c", &read(&whole)[2..]), (b"z", &[])] {
            let rest = Bytes::from(retain(batch, LIMIT, |record| record.key == Some(key)).unwrap().unwrap());
            let header = Header::parse(&rest).unwrap();
            assert_eq!(read(&rest), left);
            assert_eq!((header.base_offset(), header.last_offset(), header.leader_epoch()), (40, 42, 3));
            assert_eq!(header.producer(), batch.producer());
        }
    }
}

fn any_bytes() -> impl Strategy<Value = Option<Vec<u8>>> {
    prop::option::of(prop_oneof![Just(vec![]), prop::collection::vec(any::<u8>(), 0..200), Just(vec![1; 40_000])])
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn records_come_back_as_they_were_written(
        codec in prop::sample::select(&Codec::ALL[..]),
        written in prop::collection::vec(
            (0..i64::MAX, any_bytes(), any_bytes(), prop::collection::vec(("[ab]?", any_bytes()), 0..3)),
            1..5,
        ),
    ) {
        let mut builder = BatchBuilder::new();
        let mut expected = Vec::new();
        for (offset, (timestamp, key, value, headers)) in (10..).zip(written) {
            let borrowed = headers.iter().map(|(key, value)| (key.as_bytes(), value.as_deref()));
            let size = builder.size() + builder.record_size(timestamp, key.as_deref(), value.as_deref(), borrowed.clone());
            builder.append(timestamp, key.as_deref(), value.as_deref(), borrowed);
            prop_assert_eq!(builder.size(), size);
            let headers = headers.into_iter().map(|(key, value)| RecordHeader { key: key.into(), value: value.map(Into::into) });
            let (key, value) = (key.map(Into::into), value.map(Into::into));
            expected.push(Record { offset, timestamp, key, value, headers: headers.collect() });
        }
        let batch = validate(builder.finish(codec, Producer::NONE), &ValidationConfig::default()).unwrap().stamp(10, 0);
        prop_assert_eq!(read(&batch), expected);
    }

    #[test]
    fn a_mangled_batch_is_refused_or_readable(edits in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4)) {
        for codec in Codec::ALL {
            let mut batch = sample(codec);
            for (index, byte) in &edits {
                let at = index.index(batch.len().min(100));
                batch[at] = *byte;
            }
            seal(&mut batch);
            if let Ok(valid) = validate(batch, &ValidationConfig::default()) {
                prop_assert_eq!(read(&valid.stamp(0, 0)).len(), 3);
            }
        }
    }
}
