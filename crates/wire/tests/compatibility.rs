//! Holds the manual's table of APIs to the one that the broker serves.

use highwater_wire::api::SERVED;

#[test]
fn the_manual_lists_exactly_the_served_apis_and_versions() {
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/compatibility.md")).unwrap();
    let rows = manual.lines().skip_while(|line| *line != "| Key | API | Versions |").skip(2);
    let listed: Vec<_> = rows.take_while(|line| !line.is_empty()).collect();
    let served = SERVED.iter().map(|api| {
        let versions = if api.min == api.max { api.min.to_string() } else { format!("{} to {}", api.min, api.max) };
        format!("| {} | {:?} | {versions} |", api.key as i16, api.key)
    });
    assert_eq!(listed, served.collect::<Vec<_>>());
}
