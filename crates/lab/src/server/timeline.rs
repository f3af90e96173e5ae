//! A cluster's events and the lab's faults, as lines of text in the order of their times.

use highwater_metadata::Timestamp;
use highwater_metadata::display::Count;
use highwater_metadata::query::{Answer, EventsQuery, Query};

use crate::Cluster;

/// The events come from the broker that knows the most. If none answers, a last line says so.
pub(super) async fn lines(cluster: &Cluster) -> Vec<String> {
    let answers = cluster.ask_all(Query::Events(EventsQuery::default())).await.into_iter();
    let pages = answers.filter_map(|answer| if let Ok(Answer::Events(page)) = answer { Some(page) } else { None });
    let page = pages.max_by_key(|page| page.latest);

    let faults = cluster.fault_history().into_iter();
    let faults = faults.map(|it| (Timestamp::from(it.wall_time), format!("fault {}: {}", it.fault, it.message)));
    let events = page.iter().flat_map(|page| &page.events).map(|event| (event.time, event.to_string()));
    let mut entries: Vec<_> = faults.chain(events).collect();
    entries.sort_by_key(|(time, _)| time.0);

    let line = |(time, text): (Timestamp, String)| {
        format!("{:.3}  {text}", jiff::Timestamp::from_millisecond(time.0).unwrap_or_default())
    };
    let mut lines: Vec<_> = entries.into_iter().map(line).collect();
    match page.map(|page| page.dropped) {
        None => lines.push("No broker answers, so the cluster's own events are missing.".to_owned()),
        Some(0) => {}
        Some(dropped) => {
            lines.insert(0, format!("The cluster has let go of {}.", Count(dropped as i64, "older event")))
        }
    }
    lines
}
