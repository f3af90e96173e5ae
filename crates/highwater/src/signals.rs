//! The signals that interrupt a command.

use std::io;

use tokio::signal::unix::{SignalKind, signal};

/// Resolves on SIGINT or SIGTERM. From its first poll on, those no longer end the process.
pub async fn interruption() -> io::Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    }
}
