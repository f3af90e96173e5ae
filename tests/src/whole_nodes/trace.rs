//! Collects the log lines of all nodes and clients, with their simulated times.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::sync::Arc;

use parking_lot::Mutex;
use tracing::field::Field;
use tracing::subscriber::DefaultGuard;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::cluster::host::Clock;
use crate::cluster::running_node;

#[derive(Clone)]
pub struct Trace {
    clock: Arc<Clock>,
    prints: bool,
    totals: Arc<Mutex<Totals>>,
}

#[derive(Clone, Default)]
pub struct Totals {
    pub checksum: u32,
    /// How often the statement at each file and line has logged.
    pub counts: BTreeMap<(&'static str, u32), u64>,
}

impl Trace {
    /// Collects on this thread until the guard is dropped.
    pub fn start(clock: Arc<Clock>, prints: bool) -> (Self, DefaultGuard) {
        let trace = Self { clock, prints, totals: Arc::default() };
        let filter = Targets::new().with_target("highwater", Level::DEBUG);
        let subscriber = tracing_subscriber::registry().with(trace.clone()).with(filter);
        (trace, tracing::subscriber::set_default(subscriber))
    }

    pub fn totals(&self) -> Totals {
        self.totals.lock().clone()
    }
}

impl<S: Subscriber> Layer<S> for Trace {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let metadata = event.metadata();
        let source = running_node().map_or("      ".to_owned(), |id| format!("node {id}"));
        let mut line = format!("{:8.3} {source} {:5}", self.clock.elapsed().as_secs_f64(), metadata.level());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        let mut totals = self.totals.lock();
        totals.checksum = crc32c::crc32c_append(totals.checksum, line.as_bytes());
        *totals
            .counts
            .entry((metadata.file().unwrap_or_default(), metadata.line().unwrap_or_default()))
            .or_default() += 1;
        if self.prints {
            println!("{line}");
        }
    }
}
