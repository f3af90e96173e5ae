//! The client, and the commands built on it, against clusters of real processes.

mod admin;
mod command_line;
mod commands;
mod consumer;
mod faults;
mod fetching;
mod group_protocols;
mod groups;
mod producer;
mod security;
mod support;
mod transaction_commands;
mod transactions;
