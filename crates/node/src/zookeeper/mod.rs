//! Runs configurations that were written for Kafka with ZooKeeper.
//!
//! A broker cannot tell from its own settings that it is the only one. The address in `zookeeper.connect` is all that
//! brokers share, so it asks there (`locate`):
//!
//! - A controller that stands in for ZooKeeper (`server`) tells it the voters.
//! - A real ZooKeeper keeps its claim to be the only broker (`claim`), and shows it those of others.
//! - On loopback, a free port can be taken by one broker only, and that one tells the others so.
//! - If nobody is there, a broker whose settings fit a single one starts alone, and goes on asking.

mod claim;
mod error;
mod locate;
mod probe;
mod role;
mod server;
mod session;

pub use error::ZooKeeperError;
pub(crate) use role::settle;
pub(crate) use server::stand_in;
pub use session::Session;
