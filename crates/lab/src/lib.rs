//! Local Highwater clusters of real processes, for tests and for learning. They need neither root nor Docker.
//!
//! ```no_run
//! # async fn example() -> Result<(), highwater_lab::Error> {
//! let cluster = highwater_lab::Cluster::builder().controllers(1).start().await?;
//! println!("connect to {}", cluster.bootstrap_servers());
//! cluster.kill(2).await?;
//! cluster.start(2).await?;
//! cluster.ready().await?;
//! # Ok(())
//! # }
//! ```
//!
//! Brokers have the ids 1, 2, 3 and so on, and controllers 101, 102, 103. The nodes run the `highwater` program: see
//! [`Builder::program`]. Every `async` function needs a Tokio runtime.

#![warn(missing_docs)]

mod builder;
mod cluster;
mod error;
mod home;
mod node;
mod ports;
mod probe;

pub use builder::Builder;
pub use cluster::Cluster;
pub use error::Error;
pub use node::{Exit, Node, Role};
