//! Starts the producers of the writers and the copier.

use std::time::Duration;

use highwater_client::Producer;
use highwater_client::producer::TransactionProtocol;
use tokio::time::sleep;

use super::worker::WorkerStatus;
use crate::checker::load::{DELIVERY_TIMEOUT, REQUEST_TIMEOUT};
use crate::client_relay::CHECKER_CLIENT_ID;

/// This is shorter than the longest faults, so that timeouts also race with commits.
pub(super) const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(5);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Returns the two versions of the protocol in turn.
pub(super) fn alternate_protocol(number: u64) -> TransactionProtocol {
    if number.is_multiple_of(2) { TransactionProtocol::Negotiated } else { TransactionProtocol::V1 }
}

/// Starts a producer, which fences every earlier one with this id. It tries until it succeeds, and returns `None` if
/// the worker is stopped first.
pub(super) async fn take_over(
    servers: &str,
    id: &str,
    protocol: TransactionProtocol,
    status: &WorkerStatus,
) -> Option<Producer> {
    let attempts = async {
        loop {
            let builder = Producer::builder(servers)
                .client_id(CHECKER_CLIENT_ID)
                .transactional_id(id)
                .transaction_timeout(TRANSACTION_TIMEOUT)
                .transaction_protocol(protocol)
                .request_timeout(REQUEST_TIMEOUT)
                .delivery_timeout(DELIVERY_TIMEOUT)
                .max_block(DELIVERY_TIMEOUT);
            let producer = builder.build().expect("the addresses and the settings are valid");
            match producer.init_transactions().await {
                Ok(()) => return producer,
                Err(error) => status.note(&error),
            }
            sleep(RETRY_PAUSE).await;
        }
    };
    status.stop.run_until_cancelled(attempts).await
}
