//! The background work on this broker's logs: retention, compaction, scrub and repair.
//!
//! Each job takes a snapshot under the replica's lock, runs on a blocking thread, and hands its result back under the
//! lock. The log drops a result that a truncation has overtaken, and asks for the flush that makes any other durable.

mod cleaner;
mod removal;
mod repair;
mod retention;
mod scrub;
mod throttle;

use std::sync::Arc;

pub use self::repair::{Damaged, damage_fault, serve_copy};
use crate::context::Context;

/// Call it once the replicas have their roles and their topics' settings.
pub fn start(context: &Arc<Context>) {
    context.spawn(retention::run(context.clone()));
    context.spawn(retention::expire_producers(context.clone()));
    context.spawn(removal::run(context.clone()));
    context.spawn(cleaner::run(context.clone()));
    context.spawn(scrub::sweep(context.clone()));
    context.spawn(scrub::check_suspects(context.clone()));
    context.spawn(repair::run(context.clone()));
}
