//! Access control: the rules (Kafka's ACLs) and the SCRAM users that the controller stores, and the authorizer that
//! reads the rules.

mod authorizer;
mod filter;
mod rule;
mod rules;
mod users;

pub use authorizer::*;
pub use filter::*;
pub use highwater_security::sasl::{Credential, Hash};
pub use rule::*;
pub use rules::*;
pub use users::*;
