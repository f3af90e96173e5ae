//! `highwater relay`, which is hidden: the lab's client relays alone, for the checks that start brokers themselves.

use std::io;
use std::process::ExitCode;

use highwater_lab::internal::{Route, start_relays};

use crate::local::Error;

/// Relay loopback ports to brokers, until standard input closes
#[derive(clap::Args)]
pub struct Arguments {
    /// A port for clients, and the port of its broker
    #[arg(required = true, value_name = "PORT:BROKER_PORT", value_parser = two_ports)]
    ports: Vec<(u16, u16)>,
}

pub fn run(arguments: Arguments) -> Result<ExitCode, Error> {
    let routes = (1..).zip(arguments.ports).map(|(broker, (port, broker_port))| Route { broker, port, broker_port });
    let _relays = start_relays(&routes.collect::<Vec<_>>())?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(ExitCode::SUCCESS)
}

fn two_ports(text: &str) -> Result<(u16, u16), &'static str> {
    let ports = text.split_once(':').and_then(|(first, second)| Some((first.parse().ok()?, second.parse().ok()?)));
    ports.ok_or("expected two ports, such as 9092:19092")
}
