//! The requests of one connection that have not ended. Each is reported to the observers once, and in order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::Relay;
use super::exchange::{Exchange, Outcome};
use super::request::Request;

pub(super) struct OpenExchanges {
    relay: Arc<Relay>,
    connection: u64,
    queue: Mutex<Queue>,
}

/// The position of a request in its connection.
#[derive(Clone, Copy, Debug)]
pub(super) struct ExchangeId(u64);

#[derive(Default)]
struct Queue {
    exchanges: VecDeque<Exchange>,
    /// How many have ended, which is also the id of the first that has not.
    ended: u64,
}

impl OpenExchanges {
    pub fn new(relay: Arc<Relay>, connection: u64) -> Self {
        Self { relay, connection, queue: Mutex::default() }
    }

    pub fn open(&self, request: &Request, arrived_at: Instant) -> ExchangeId {
        let mut queue = self.queue.lock();
        let exchange = Exchange {
            connection: self.connection,
            client_id: request.client_id.clone(),
            broker: self.relay.route.broker,
            api_key: request.api_key,
            version: request.version,
            request: request.body.clone(),
            fetch_session: request.fetch_session.clone(),
            response: None,
            arrived_at,
            delivered_at: None,
            ended_at: arrived_at,
            outcome: if request.expects_answer { Outcome::Answered } else { Outcome::NoAnswerExpected },
            fault: None,
            metadata: self.relay.state.metadata.clone(),
        };
        self.relay.state.observers.read().iter().for_each(|observer| observer.request_arrived(&exchange));
        queue.exchanges.push_back(exchange);
        ExchangeId(queue.ended + queue.exchanges.len() as u64 - 1)
    }

    /// Changes an exchange, unless it has ended.
    pub fn update(&self, id: ExchangeId, change: impl FnOnce(&mut Exchange)) {
        let mut queue = self.queue.lock();
        let index = id.0.checked_sub(queue.ended);
        if let Some(exchange) = index.and_then(|index| queue.exchanges.get_mut(index as usize)) {
            change(exchange);
        }
    }

    /// Ends the oldest exchange, which `id` names, unless the end of the connection has done so.
    pub fn end(&self, id: ExchangeId, outcome: Outcome) {
        let mut queue = self.queue.lock();
        if id.0 == queue.ended
            && let Some(exchange) = queue.exchanges.pop_front()
        {
            queue.ended += 1;
            self.report(Exchange { outcome, ..exchange });
        }
    }

    /// Ends every exchange. The fault that touched one of them is the reason for those behind it too.
    pub fn end_all(&self, outcome: Outcome) {
        let mut queue = self.queue.lock();
        queue.ended += queue.exchanges.len() as u64;
        let mut fault = None;
        for mut exchange in queue.exchanges.drain(..) {
            fault = exchange.fault.take().or(fault);
            if exchange.outcome != Outcome::NoAnswerExpected {
                exchange.outcome = outcome;
            }
            self.report(Exchange { fault: fault.clone(), ..exchange });
        }
    }

    fn report(&self, mut exchange: Exchange) {
        let state = &self.relay.state;
        exchange.ended_at = Instant::now();
        if exchange.fault.is_none() {
            exchange.fault = state.links.describe(&exchange.client_id, exchange.broker).map(Arc::from);
        }
        state.observers.read().iter().for_each(|observer| observer.observe(&exchange));
    }
}

impl Drop for OpenExchanges {
    fn drop(&mut self) {
        self.relay.state.observers.read().iter().for_each(|observer| observer.connection_closed(self.connection));
    }
}
