//! Everything that a node takes from the machine it runs on: files, the network, the wall clock, threads and random
//! numbers.
//!
//! Each is a trait, and a [`Host`] holds one implementation of each. [`os`] has the real ones. A test can pass others,
//! and so run whole nodes in one process. Monotonic time needs no trait, because a paused tokio runtime controls it.
//!
//! This crate is internal to Highwater: its items may change in any release.

#![cfg_attr(not(test), deny(clippy::disallowed_methods))]

mod clock;
pub mod directory;
#[cfg(test)]
mod directory_tests;
mod env;
pub mod fs;
mod host;
mod log_levels;
mod log_rate_limiter;
pub mod net;
#[expect(clippy::disallowed_methods, reason = "this module is what lies below the seams")]
pub mod os;
pub mod threads;
pub mod versioned;
mod when_woken;

pub use clock::PauseAwareClock;
pub use env::{BlockingPool, Env};
pub use host::{Host, PageCache, Random, UnknownPageCache, WallClock};
pub use log_levels::{LogLevels, TargetLevels};
pub use log_rate_limiter::{LogRateLimiter, LogRateLimiters, SuppressedCount};
pub use when_woken::WhenWoken;
