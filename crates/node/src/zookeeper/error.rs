//! Why a broker with `zookeeper.connect` stops, and the lines to change.

use std::path::PathBuf;

use highwater_metadata::Address;
use highwater_metadata::settings::keys;

use crate::Config;

/// The port that the advice gives to the controller. Files for ZooKeeper often have the usual one, 9093, in use.
const CONTROLLER_PORT: u16 = 9099;

#[derive(Debug, thiserror::Error)]
pub enum ZooKeeperError {
    #[error("this broker is one of several, since {evidence}, and each would be a cluster of its own. {advice}")]
    SeveralBrokers { evidence: String, advice: String },
    #[error(
        "a controller stands in for ZooKeeper at {address}, but the broker in {directory} has been its own controller, \
         and its data belongs to that cluster of one. To join, empty that directory (in Compose, `down --volumes`). To \
         keep the data and stay alone, set process.roles=broker,controller"
    )]
    WasAlone { address: Address, directory: PathBuf },
    #[error(
        "the broker in {directory} belongs to a cluster whose controller stood in for ZooKeeper, and that is not what \
         answers at {address}; start that controller again, or empty the directory"
    )]
    WasJoined { address: Address, directory: PathBuf },
    #[error("this broker cannot tell whether it is the only one, since {cause}. {advice}")]
    Unchecked { cause: String, advice: String },
    #[error(
        "{setting} asks for a protected ZooKeeper, and the controller that stands in for one at {address} has neither \
         TLS nor logins; remove it, or give the brokers controller.quorum.voters and a protected controller listener"
    )]
    Unprotected { setting: &'static str, address: Address },
    #[error("node {0} is a controller that stands in for ZooKeeper; give this broker another broker.id")]
    IdOfController(i32),
}

/// Returns the lines to change, spelled as in a compose file or as in a properties file.
pub(super) fn advice(config: &Config) -> String {
    let name = |name: &str| match config.in_image {
        true => format!("KAFKA_{}", name.to_uppercase().replace('.', "_")),
        false => name.to_owned(),
    };
    let line =
        |setting, value: &str| format!("\n    {}{}{value}", name(setting), if config.in_image { ": " } else { "=" });
    let stand_in = match config.in_image {
        true => "give the ZooKeeper service the same image as this one:\n    image: highwater",
        false => "run this in ZooKeeper's place:\n    highwater server zookeeper.properties",
    };
    let own = config.listeners.broker.iter().find(|listener| listener.name == config.listeners.inter_broker);
    let host = own.map_or("HOST", |listener| &listener.advertised.host);
    let voters = format!("{}@{host}:{CONTROLLER_PORT},ID@HOST:{CONTROLLER_PORT},...", config.node_id);
    let listeners = format!("{},CONTROLLER://:{CONTROLLER_PORT}", config.settings.get(keys::LISTENERS).join(","));
    format!(
        "For one cluster, {stand_in}\nOr replace {} on each broker, with an entry for every broker in the first \
         line:{}{}\nIf this is the only broker, add:{}",
        name(keys::ZOOKEEPER_CONNECT.name()),
        line(keys::CONTROLLER_QUORUM_VOTERS.name(), &voters),
        line(keys::LISTENERS.name(), &listeners),
        line(keys::PROCESS_ROLES.name(), "broker,controller"),
    )
}
