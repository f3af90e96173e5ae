//! The gRPC paths, and the numbers and types of the fields, stay as other releases know them.

use std::collections::BTreeSet;

/// A line of `golden.txt` is never changed or removed. A new field or method gets a new line.
#[test]
fn every_field_and_method_keeps_its_number_and_type() {
    let built = BTreeSet::from_iter(include_str!(concat!(env!("OUT_DIR"), "/fields.txt")).lines());
    let golden = BTreeSet::from_iter(include_str!("../golden.txt").lines());
    let differences: Vec<_> = built.symmetric_difference(&golden).collect();
    assert!(differences.is_empty(), "these are in only one of proto/ and golden.txt: {differences:#?}");
}
