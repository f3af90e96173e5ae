//! Reads and writes a connection's bytes, and charges their memory to the pool.

use std::pin::pin;
use std::task::Poll;

use bytes::BytesMut;
use highwater_env::Env;
use highwater_security::Stream;
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, timeout};

use super::input::Input;
use super::memory_pool::MemoryLease;
use super::memory_state::{Reservation, Stall};
use super::{CloseReason, ConnectionLimits};
use crate::api::ResponseBuffer;

/// The most that the kernel queues for a client beyond what is on its way. Without this, one that does not read would
/// hold megabytes there, which a container's memory limit counts too.
const UNSENT_BYTES: usize = 128 << 10;
/// While a request waits, the next is read this far, in order to notice that the client has gone.
const PEEK_BYTES: usize = 1 << 10;

pub struct Transport<'a> {
    env: &'a Env,
    pub limits: &'a ConnectionLimits,
    pub lease: &'a MemoryLease<'a>,
    pub reader: Reader,
    pub output: ResponseBuffer,
    /// The memory of the requests that have been taken and not answered.
    pub in_flight_bytes: usize,
    /// The memory that the connection keeps between requests.
    pub retained_bytes: usize,
    /// Since when the broker has been waiting for the rest of a frame.
    half_sent_since: Option<Instant>,
}

pub struct Reader {
    stream: Stream,
    pub input: Input,
    pub client_sends: bool,
}

impl<'a> Transport<'a> {
    pub fn new(
        stream: Stream,
        env: &'a Env,
        limits: &'a ConnectionLimits,
        lease: &'a MemoryLease<'a>,
    ) -> Result<Self, CloseReason> {
        highwater_env::os::limit_unsent_bytes(stream.socket(), UNSENT_BYTES as u32)?;
        let reader = Reader { stream, input: Input::new(limits.config.max_request_bytes), client_sends: true };
        Ok(Self {
            env,
            limits,
            lease,
            reader,
            output: ResponseBuffer::default(),
            in_flight_bytes: 0,
            retained_bytes: 0,
            half_sent_since: None,
        })
    }

    pub fn next_frame(&mut self) -> Result<Option<BytesMut>, CloseReason> {
        match self.reader.input.next_frame()? {
            None if !self.reader.client_sends => Err(CloseReason::ByClient),
            None => Ok(None),
            frame => {
                self.half_sent_since = None;
                Ok(frame)
            }
        }
    }

    /// A request must not count twice once it is complete. That would take the pool over its limit without a
    /// reservation, and honest clients would be closed for it.
    pub fn held(&self) -> usize {
        let input = &self.reader.input;
        self.held_beside_input() + input.allocated() - input.shared_with_last_frame().min(self.in_flight_bytes)
    }

    fn held_beside_input(&self) -> usize {
        self.in_flight_bytes + self.retained_bytes + self.output.buffer.capacity()
    }

    /// Records what the connection holds before it waits. If it waits only for the rest of a frame, this returns the
    /// deadline for that frame.
    pub fn account_before_wait(&mut self, now: Instant) -> Option<Instant> {
        if self.in_flight_bytes == 0 {
            self.reader.input.shrink();
        }
        let is_half_sent = self.in_flight_bytes == 0 && !self.reader.input.buffer.is_empty();
        self.half_sent_since = is_half_sent.then(|| self.half_sent_since.unwrap_or(now));
        self.lease.hold(
            self.held(),
            (self.in_flight_bytes == 0).then(|| Stall::Request(self.half_sent_since.unwrap_or(now))),
        );
        self.half_sent_since.map(|since| since + self.limits.config.request_limit)
    }

    /// Records what a muted connection holds. One that has read requests ahead may keep them for minutes, so it counts as
    /// stalled, and is closed when others need that memory.
    pub fn account_while_muted(&mut self) {
        self.reader.input.shrink_to_fit();
        self.half_sent_since = None;
        let has_read_ahead = self.in_flight_bytes == 0 && self.reader.input.buffer.len() > PEEK_BYTES;
        self.lease.hold(self.held(), has_read_ahead.then(|| Stall::Response(Instant::now())));
    }

    /// Reads once. This is safe to cancel.
    pub async fn fill(&mut self) -> Result<(), CloseReason> {
        // Waiting first keeps an idle connection from holding a buffer that it may never use.
        self.reader.stream.readable().await?;
        if let Some(capacity) = self.reader.input.wanted_capacity() {
            let input = &self.reader.input;
            let reservation = Reservation {
                is_unproven: !input.is_proven(),
                request_bytes: input.next_size(),
                total: self.held_beside_input() + capacity,
                may_overdraw: self.in_flight_bytes == 0,
            };
            let has_waited = self.lease.reserve(reservation).await;
            self.reader.input.grow(capacity);
            // The wait for memory was not the client's fault. The time from here on is, because the read may still find
            // nothing.
            if self.in_flight_bytes == 0 {
                let since = self.half_sent_since.filter(|_| !has_waited).unwrap_or_else(Instant::now);
                self.half_sent_since = Some(since);
                self.lease.hold(self.held(), Some(Stall::Request(since)));
            }
        }
        self.reader.read().await
    }

    /// Nothing is read meanwhile, so a client that does not read its responses holds up only itself.
    pub async fn flush(&mut self) -> Result<(), CloseReason> {
        if self.output.is_empty() {
            return Ok(());
        }
        let held = self.held() + self.output.splice_bytes();
        let mut flushing = pin!(self.output.flush(&mut self.reader.stream, self.env));
        if let Poll::Ready(outcome) = std::future::poll_fn(|task| Poll::Ready(flushing.as_mut().poll(task))).await {
            return Ok(outcome?);
        }
        self.lease.hold(held + ResponseBuffer::FLUSH_BYTES + UNSENT_BYTES, Some(Stall::Response(Instant::now())));
        timeout(self.limits.config.idle_limit, flushing).await.map_err(|_| CloseReason::Idle)??;
        self.lease.hold(held, None);
        Ok(())
    }
}

impl Reader {
    /// Waits until the client has closed its side, as far as that can be seen without taking memory.
    pub async fn closed(&mut self) -> Result<(), CloseReason> {
        while self.client_sends {
            if self.input.buffer.len() >= PEEK_BYTES || !self.input.wants_more() {
                std::future::pending::<()>().await;
            }
            self.stream.readable().await?;
            if self.input.buffer.len() == self.input.buffer.capacity() {
                self.input.grow(PEEK_BYTES);
            }
            self.read().await?;
        }
        Ok(())
    }

    async fn read(&mut self) -> Result<(), CloseReason> {
        self.client_sends = self.stream.read_buf(&mut self.input.buffer).await? > 0;
        Ok(())
    }
}
