//! The quotas that `fault throttle` has set, so that they can be listed and healed.

use std::collections::BTreeMap;

use parking_lot::Mutex;

/// The throttles in force, by client id.
pub(crate) type Throttles = Mutex<BTreeMap<String, Throttle>>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Throttle {
    pub rate: u64,
    /// The client id's own quotas for producing and fetching, which healing puts back.
    pub before: [Option<f64>; 2],
}
