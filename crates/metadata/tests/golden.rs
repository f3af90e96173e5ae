//! What the controller stores and what nodes send each other keeps its JSON form.
//!
//! A line of `golden/messages.txt` is never changed or removed. A new variant or field gets a new line, and a new
//! variant also a new feature level.

use std::collections::BTreeSet;
use std::{env, fs};

use highwater_metadata::access::{Hash, Names, Operation, Pattern, Permission, ResourceType};
use highwater_metadata::protocol::*;
use highwater_metadata::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

fn samples(name: &str) -> Vec<Value> {
    let lines = include_str!("golden/messages.txt").lines().filter_map(|line| line.split_once(' '));
    let samples: Vec<_> = lines.filter(|line| line.0 == name).map(|line| line.1.parse().unwrap()).collect();
    assert!(!samples.is_empty(), "there is no sample of {name}");
    samples
}

/// Returns whether `written` has all that `golden` has. It may have fields that were added later.
fn keeps(written: &Value, golden: &Value) -> bool {
    match (written, golden) {
        (Value::Object(written), Value::Object(golden)) => {
            golden.iter().all(|(key, golden)| written.get(key).is_some_and(|written| keeps(written, golden)))
        }
        (Value::Array(written), Value::Array(golden)) => {
            written.len() == golden.len() && written.iter().zip(golden).all(|(written, golden)| keeps(written, golden))
        }
        _ => written == golden,
    }
}

fn assert_read_and_written<T: Serialize + DeserializeOwned>(golden: &Value) {
    let read: T = serde_json::from_value(golden.clone()).unwrap_or_else(|error| panic!("{golden}: {error}"));
    assert!(keeps(&json!(read), golden), "{golden} is written as {}", json!(read));
}

/// Also checks that every variant has a sample. Serde names them all when it meets an unknown one.
fn check_enum<T: Serialize + DeserializeOwned>(name: &str) {
    let samples = samples(name);
    samples.iter().for_each(assert_read_and_written::<T>);
    let is_tagged = samples[0].get("kind").is_some();
    let variant_of = |sample: &Value| match sample {
        Value::Object(fields) if !is_tagged => fields.keys().next().unwrap().clone(),
        _ => sample.get("kind").unwrap_or(sample).as_str().unwrap().to_owned(),
    };
    let unknown = if is_tagged { json!({ "kind": "?" }) } else { json!("?") };
    let error = serde_json::from_value::<T>(unknown).err().unwrap().to_string();
    let variants: BTreeSet<_> = error.split('`').skip(3).step_by(2).map(str::to_owned).collect();
    assert_eq!(samples.iter().map(variant_of).collect::<BTreeSet<_>>(), variants, "the variants of {name}");
}

#[test]
fn every_stored_variant_keeps_its_form() {
    check_enum::<Record>("record");
    check_enum::<Reason>("reason");
    check_enum::<TruncationCause>("truncation_cause");
    check_enum::<Fault>("fault");
    check_enum::<Election>("election");
    check_enum::<BrokerState>("broker_state");
    check_enum::<Subject>("subject");
    check_enum::<Change>("change");
    check_enum::<Report>("report");
    check_enum::<ResourceType>("resource_type");
    check_enum::<Pattern>("pattern");
    check_enum::<Operation>("operation");
    check_enum::<Permission>("permission");
    check_enum::<Hash>("hash");
}

#[test]
fn every_message_between_broker_and_controller_keeps_its_form() {
    check_enum::<Request>("request");
    check_enum::<BrokerRequest>("broker_request");
    check_enum::<AdminRequest>("admin_request");
    check_enum::<VoterChange>("voter_change");
    samples("voter_set").iter().for_each(assert_read_and_written::<VoterSet>);
    check_enum::<Lag>("lag");
    check_enum::<Edit>("edit");
    check_enum::<ConfigEntity>("config_entity");
    check_enum::<ElectionKind>("election_kind");
    check_enum::<Names>("names");
    check_enum::<Reply>("reply");
    check_enum::<RequestErrorKind>("refusal_kind");
    samples("heartbeat").iter().for_each(assert_read_and_written::<Heartbeat>);
    samples("suspicion").iter().for_each(assert_read_and_written::<Suspicion>);
    samples("quorum_status").iter().for_each(assert_read_and_written::<QuorumStatus>);
}

/// With `UPDATE_GOLDEN` set, it writes the image of the latest feature level from the sample records.
#[test]
fn the_image_of_each_feature_level_keeps_its_form() {
    let path = |level| format!("{}/tests/golden/image-{level}.json", env!("CARGO_MANIFEST_DIR"));
    if env::var_os("UPDATE_GOLDEN").is_some() {
        let mut image = MetadataImage::default();
        let records = samples("record").into_iter().map(|sample| serde_json::from_value(sample).unwrap());
        let kept = records.filter(|record| {
            !matches!(
                record,
                Record::TopicDeleted { .. } | Record::BrokerUnregistered { .. } | Record::RulesRemoved { .. }
            )
        });
        image.apply(MetadataOffset(1), &Entry { time: Timestamp(7), records: kept.collect() });
        image.deleted_topics.insert(TopicId::default());
        fs::write(path(FeatureLevel::LATEST.0), format!("{}\n", json!(image))).unwrap();
    }
    for level in FeatureLevel::INITIAL.0..=FeatureLevel::LATEST.0 {
        assert_read_and_written::<MetadataImage>(&fs::read_to_string(path(level)).unwrap().parse().unwrap());
    }
}
