//! Access control: the ACLs (called rules in messages) and the SCRAM users that the controller stores.

mod filter;
mod rule;
mod rules;
mod users;

pub use filter::*;
pub use highwater_security::sasl::{Credential, Hash};
pub use rule::*;
pub use rules::*;
pub use users::*;

/// Checks a name that is to be stored.
fn check_text(noun: &str, text: &str, longest: usize) -> Result<(), String> {
    if text.is_empty() {
        Err(format!("a {noun} cannot be empty"))
    } else if text.len() > longest {
        Err(format!("a {noun} can have {longest} bytes at most, not {}", text.len()))
    } else if text.contains(char::is_control) {
        Err(format!("a {noun} cannot contain control characters"))
    } else {
        Ok(())
    }
}
