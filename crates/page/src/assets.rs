//! The page's files. A server sends them one by one, and a recording holds them all.

pub(crate) const INDEX: &str = include_str!("../assets/index.html");
/// Each file's name under `/page/`, and its text.
pub(crate) const STYLES: &[(&str, &str)] = &[
    ("course.css", include_str!("../assets/course.css")),
    ("rewind.css", include_str!("../assets/rewind.css")),
    ("style.css", include_str!("../assets/style.css")),
    ("views.css", include_str!("../assets/views.css")),
];
pub(crate) const SCRIPTS: &[(&str, &str)] = &[
    ("controller.js", include_str!("../assets/controller.js")),
    ("dom.js", include_str!("../assets/dom.js")),
    ("faults.js", include_str!("../assets/faults.js")),
    ("frames.js", include_str!("../assets/frames.js")),
    ("glossary.js", include_str!("../assets/glossary.js")),
    ("group.js", include_str!("../assets/group.js")),
    ("lab.js", include_str!("../assets/lab.js")),
    ("lesson.js", include_str!("../assets/lesson.js")),
    ("log.js", include_str!("../assets/log.js")),
    ("main.js", include_str!("../assets/main.js")),
    ("panels.js", include_str!("../assets/panels.js")),
    ("partition.js", include_str!("../assets/partition.js")),
    ("past-partition.js", include_str!("../assets/past-partition.js")),
    ("past-state.js", include_str!("../assets/past-state.js")),
    ("producer.js", include_str!("../assets/producer.js")),
    ("rebalance.js", include_str!("../assets/rebalance.js")),
    ("record.js", include_str!("../assets/record.js")),
    ("rewind-bar.js", include_str!("../assets/rewind-bar.js")),
    ("rewind.js", include_str!("../assets/rewind.js")),
    ("terms.js", include_str!("../assets/terms.js")),
    ("timeline.js", include_str!("../assets/timeline.js")),
    ("transactions.js", include_str!("../assets/transactions.js")),
    ("view-parts.js", include_str!("../assets/view-parts.js")),
    ("views.js", include_str!("../assets/views.js")),
    ("what-if.js", include_str!("../assets/what-if.js")),
];
