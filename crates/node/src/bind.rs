//! Opening a node's listening sockets.

use std::io;

use highwater_env::net::{Listener, Net};
use highwater_metadata::Address;

#[derive(Debug, thiserror::Error)]
pub enum BindError {
    #[error("cannot listen on {address}: the port is in use; stop the program that has it, or change {setting}")]
    InUse { setting: &'static str, address: Address },
    #[error(
        "cannot listen on {address}: {source}; in {setting}, give a host of this machine and a port that you may use"
    )]
    Other { setting: &'static str, address: Address, source: io::Error },
}

/// Listens at `address`, which comes from `setting`, for the current runtime.
pub(crate) fn bind(net: &dyn Net, setting: &'static str, address: &Address) -> Result<Box<dyn Listener>, BindError> {
    net.bind(address).map_err(|source| match source.kind() {
        io::ErrorKind::AddrInUse => BindError::InUse { setting, address: address.clone() },
        _ => BindError::Other { setting, address: address.clone(), source },
    })
}
