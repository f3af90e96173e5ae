//! One client's connection. Requests are answered in order. Produce requests are appended without waiting for earlier
//! ones to be acknowledged, and every other request has the connection to itself. A connection that is over a quota is
//! muted: the requests that it has taken are answered, and no further one is taken.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use highwater_security::ListenerSecurity;
use highwater_wire::{RequestHeader, count_elements, throttle_time};
use kafka_protocol::messages::ApiKey;
use tokio::time::{Instant, sleep, sleep_until};

use super::memory_state::{Reservation, Stall};
use super::sasl::SaslSession;
use super::{CloseReason, Transport};
use crate::api::{self, ClientConnection, Disconnect, ProducePipeline, Route};
use crate::quota::Usage;

/// How long a request is still worked on after its client has closed its side.
const LINGER: Duration = Duration::from_secs(2);
/// What one element of a request costs once it is decoded, with its part of the response.
const ELEMENT_BYTES: usize = 256;
/// A request up to this size cannot have enough elements to matter.
const UNCOUNTED_BYTES: usize = 64;
/// A produce request with so few partitions is charged only once it has been appended.
const UNCOUNTED_PARTITIONS: usize = 64;
const LEAST_PARTITION_BYTES: usize = 6;

pub struct Connection<'a> {
    client: ClientConnection,
    session: SaslSession<'a>,
    transport: Transport<'a>,
    pipeline: ProducePipeline,
    /// What comes after the produce requests in the pipeline: another kind of request, or the end.
    next: Option<Result<(RequestHeader, Bytes), CloseReason>>,
}

impl<'a> Connection<'a> {
    pub fn new(client: ClientConnection, guard: &'a ListenerSecurity, transport: Transport<'a>) -> Self {
        Self { client, session: SaslSession::new(guard), transport, pipeline: ProducePipeline::default(), next: None }
    }

    pub async fn run(mut self, login_deadline: Instant) -> CloseReason {
        let Err(reason) = self.serve(login_deadline).await;
        if let CloseReason::UnexpectedTls = reason {
            // A TLS client retries after a plain close, but gives up after a response that is not TLS.
            self.transport.output.buffer.extend_from_slice(&[0; 8]);
            _ = self.transport.flush().await;
        }
        reason
    }

    async fn serve(&mut self, login_deadline: Instant) -> Result<Infallible, CloseReason> {
        self.session.log_in(&mut self.client, &mut self.transport, login_deadline).await?;
        let idle_limit = self.transport.limits.config.idle_limit;
        let mut last_active = Instant::now();
        // One timer serves every limit and produce timeout. It is reset only to fire sooner, which is rare.
        let mut timer = pin!(sleep(idle_limit));
        loop {
            self.take_requests().await;
            self.pipeline.write_ready(&self.client, &mut self.transport.output.buffer)?;
            if let Err(error) = self.pipeline.take_silent_failure() {
                self.next = Some(Err(CloseReason::UnacknowledgedWrite(error)));
            }
            self.transport.in_flight_bytes = self.pipeline.bytes();
            self.transport.retained_bytes = self.pipeline.kept_bytes();
            self.transport.flush().await?;
            if self.pipeline.is_empty()
                && let Some(next) = self.next.take()
            {
                let (header, body) = next?;
                self.answer(header, body).await?;
                last_active = Instant::now();
                continue;
            }
            if self.client.quota.is_muted() {
                Box::pin(self.wait_while_muted()).await?;
                last_active = Instant::now();
                continue;
            }
            let takes_more = self.next.is_none() && self.pipeline.has_room();
            if takes_more && !(self.transport.reader.client_sends && self.transport.reader.input.wants_more()) {
                continue;
            }
            self.transport.in_flight_bytes += self.next.iter().flatten().map(|(_, body)| body.len()).sum::<usize>();
            let frame_due =
                self.transport.account_before_wait(last_active).filter(|due| *due < last_active + idle_limit);
            let deadline = self.pipeline.deadline().or(frame_due).unwrap_or(last_active + idle_limit);
            if deadline < timer.deadline() {
                timer.as_mut().reset(deadline);
            }
            tokio::select! {
                biased;
                () = self.pipeline.first_confirmed(), if !self.pipeline.is_empty() => {}
                outcome = self.transport.fill(), if takes_more => outcome?,
                () = &mut timer => {
                    let now = Instant::now();
                    if self.pipeline.is_empty() && now >= deadline {
                        return Err(if frame_due.is_some() { CloseReason::SlowRequest } else { CloseReason::Idle });
                    }
                    self.pipeline.expire(now);
                    timer.set(sleep_until(last_active.max(now) + idle_limit));
                    continue;
                }
            }
            last_active = Instant::now();
        }
    }

    /// Waits until the mute is over or a produce request can be answered. No limit on idle time applies meanwhile.
    async fn wait_while_muted(&mut self) -> Result<(), CloseReason> {
        self.transport.account_while_muted();
        let deadline = self.pipeline.deadline();
        let reader = &mut self.transport.reader;
        let gone = async {
            reader.closed().await?;
            // What a client has sent before it closed its side is still served.
            if !reader.input.wants_more() {
                std::future::pending::<()>().await;
            }
            Err(CloseReason::ByClient)
        };
        tokio::select! {
            biased;
            () = self.pipeline.first_confirmed(), if deadline.is_some() => {}
            () = self.client.quota.unmuted() => {}
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {
                self.pipeline.expire(Instant::now());
            }
            outcome = gone, if deadline.is_none() => return outcome,
        }
        Ok(())
    }

    /// Appends all the produce requests that have arrived, together.
    async fn take_requests(&mut self) {
        while self.next.is_none() && self.pipeline.has_room() && !self.client.quota.is_muted() {
            match self.take_request().await {
                Ok(true) => {}
                Ok(false) => break,
                Err(reason) => self.next = Some(Err(reason)),
            }
        }
        if self.pipeline.needs_verification() {
            Box::pin(self.pipeline.verify(&self.client)).await;
        }
        if let Err(error) = self.pipeline.append() {
            self.next = Some(Err(CloseReason::UnacknowledgedWrite(error)));
        }
    }

    async fn take_request(&mut self) -> Result<bool, CloseReason> {
        let Some(mut frame) = self.transport.next_frame()? else { return Ok(false) };
        let header = api::parse_header(&mut frame)?;
        self.session.check(&header, &self.client)?;
        if api::route(header.api_key) == Route::ProducePipeline {
            self.reserve_for_partitions(&header, &frame).await?;
            self.transport.in_flight_bytes = self.pipeline.bytes() + frame.len();
            let (lease, held_beside) = (self.transport.lease, self.transport.held() - frame.len());
            let reserve = |request_bytes| {
                let total = held_beside + request_bytes;
                lease.reserve(Reservation { is_unproven: false, request_bytes, total, may_overdraw: true })
            };
            self.pipeline.stage(&self.client, &header, frame, reserve).await?;
        } else {
            self.next = Some(Ok((header, frame.freeze())));
        }
        Ok(true)
    }

    /// A produce request may wait for its turn to decompress, with all its partitions decoded.
    async fn reserve_for_partitions(&mut self, header: &RequestHeader, body: &[u8]) -> Result<(), CloseReason> {
        let is_counted = body.len() > UNCOUNTED_PARTITIONS * LEAST_PARTITION_BYTES;
        let elements = if is_counted { count_elements(header.api_key, header.version, body)? } else { 0 };
        if elements > UNCOUNTED_PARTITIONS {
            let request_bytes = body.len() + elements * ELEMENT_BYTES;
            self.transport.in_flight_bytes = self.pipeline.bytes() + request_bytes;
            let total = self.transport.held();
            self.transport
                .lease
                .reserve(Reservation { is_unproven: false, request_bytes, total, may_overdraw: true })
                .await;
        }
        Ok(())
    }

    async fn answer(&mut self, header: RequestHeader, body: Bytes) -> Result<(), CloseReason> {
        let transport = &mut self.transport;
        let began = Instant::now();
        if api::route(header.api_key) == Route::Sasl {
            return self.session.answer(&mut self.client, transport, header, body).await;
        }
        let is_counted = body.len() > UNCOUNTED_BYTES;
        let elements = if is_counted { count_elements(header.api_key, header.version, &body)? } else { 0 };
        let is_copied =
            highwater_wire::api::find(header.api_key).is_some_and(|api| header.version < api.oldest_coded());
        transport.in_flight_bytes = body.len() * (1 + usize::from(is_copied)) + elements * ELEMENT_BYTES;
        let lease = transport.lease;
        let total = transport.held();
        lease
            .reserve(Reservation {
                is_unproven: false,
                request_bytes: transport.in_flight_bytes,
                total,
                may_overdraw: true,
            })
            .await;
        lease.wait_for_drain().await;
        // A fetch or a join may wait for a long time. It should not outlast its client, or keep memory that is needed.
        let abandoned = async {
            lease.hold(total, Some(Stall::Response(Instant::now())));
            transport.reader.closed().await?;
            sleep(LINGER).await;
            Err(CloseReason::ByClient)
        };
        tokio::select! {
            biased;
            answered = api::dispatch(&self.client, &header, body, &mut transport.output) => answered?,
            reason = abandoned => return reason,
        }
        self.client.services.request_times.record(header.api_key, began.elapsed());
        if self.client.services.quotas.has_quotas() {
            let is_fetch = header.api_key == ApiKey::Fetch as i16;
            let usage = if is_fetch { Usage::Fetch { bytes: transport.output.total_bytes() } } else { Usage::Other };
            let delay = self.client.charge(&header, usage);
            // The buffer was flushed before this request, so it holds just the one response.
            if let Some(frame) = transport.output.buffer.get_mut(size_of::<i32>()..).filter(|_| !delay.is_zero()) {
                throttle_time::set(frame, header.api_key, header.version, delay);
            }
        }
        // The header keeps the request's buffer alive.
        drop(header);
        transport.in_flight_bytes = 0;
        if self.client.disconnect.get() == Some(&Disconnect::Abandoned) {
            return Err(CloseReason::Abandoned);
        }
        transport.flush().await?;
        if self.client.disconnect.get() == Some(&Disconnect::StaleCoordinator) {
            return Err(CloseReason::StaleCoordinator);
        }
        // Requests that have already arrived need no read, and a read is where the task would otherwise yield.
        tokio::task::consume_budget().await;
        Ok(())
    }
}
