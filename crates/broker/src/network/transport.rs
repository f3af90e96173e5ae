//! A connection's bytes in both directions, and the memory that they are charged.

use std::pin::pin;
use std::task::Poll;

use bytes::BytesMut;
use highwater_security::Stream;
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, timeout};

use super::input::Input;
use super::ledger::Wish;
use super::memory::Account;
use super::{Closed, Gate};
use crate::api::Output;

/// The most that the kernel queues for a client beyond what is on its way. Without this, one that does not read would
/// hold megabytes there, which a container's memory limit counts too.
const UNSENT_BYTES: usize = 128 << 10;
/// While a request waits, the next is read this far, in order to notice that the client has gone.
const PEEK_BYTES: usize = 1 << 10;

pub struct Transport<'a> {
    pub gate: &'a Gate,
    pub account: &'a Account<'a>,
    pub reader: Reader,
    pub output: Output,
    /// The memory of the requests that have been taken and not answered.
    pub in_hand: usize,
    /// The memory that the connection keeps between requests.
    pub kept: usize,
    /// Since when the broker has been waiting for the rest of a frame.
    half_sent_since: Option<Instant>,
}

pub struct Reader {
    stream: Stream,
    pub input: Input,
    pub client_sends: bool,
}

impl<'a> Transport<'a> {
    pub fn new(stream: Stream, gate: &'a Gate, account: &'a Account<'a>) -> Result<Self, Closed> {
        #[cfg(target_os = "linux")]
        socket2::SockRef::from(stream.socket()).set_tcp_notsent_lowat(UNSENT_BYTES as u32)?;
        let reader = Reader { stream, input: Input::new(gate.config.max_request_bytes), client_sends: true };
        Ok(Self { gate, account, reader, output: Output::default(), in_hand: 0, kept: 0, half_sent_since: None })
    }

    pub fn next_frame(&mut self) -> Result<Option<BytesMut>, Closed> {
        match self.reader.input.next_frame()? {
            None if !self.reader.client_sends => Err(Closed::ByClient),
            None => Ok(None),
            frame => {
                self.half_sent_since = None;
                Ok(frame)
            }
        }
    }

    pub fn held(&self) -> usize {
        self.reader.input.allocated() + self.in_hand + self.kept + self.output.buffer.capacity()
    }

    /// Enters what the connection holds before it waits. If it waits for nothing but the rest of a frame, this returns
    /// when that is due.
    pub fn rest(&mut self, now: Instant) -> Option<Instant> {
        if self.in_hand == 0 {
            self.reader.input.shed();
        }
        let is_half_sent = self.in_hand == 0 && !self.reader.input.buffer.is_empty();
        self.half_sent_since = is_half_sent.then(|| self.half_sent_since.unwrap_or(now));
        self.account.hold(self.held(), (self.in_hand == 0).then(|| self.half_sent_since.unwrap_or(now)));
        self.half_sent_since.map(|since| since + self.gate.config.request_limit)
    }

    /// Reads once. It is safe to cancel.
    pub async fn fill(&mut self) -> Result<(), Closed> {
        // Waiting first keeps an idle connection from holding a buffer that it may never use.
        self.reader.stream.readable().await?;
        if let Some(capacity) = self.reader.input.wanted_capacity() {
            let input = &self.reader.input;
            let wish = Wish {
                is_unproven: !input.is_proven(),
                request_bytes: input.next_size(),
                total: self.held() - input.allocated() + capacity,
                may_overdraw: self.in_hand == 0,
            };
            let has_waited = self.account.reserve(wish).await;
            self.reader.input.grow(capacity);
            // The wait was not the client's doing. From here on it is, since the read may find nothing after all.
            if self.in_hand == 0 {
                let since = self.half_sent_since.filter(|_| !has_waited).unwrap_or_else(Instant::now);
                self.half_sent_since = Some(since);
                self.account.hold(self.held(), Some(since));
            }
        }
        self.reader.read().await
    }

    /// Nothing is read meanwhile, so a client that does not read its responses holds up only itself.
    pub async fn flush(&mut self) -> Result<(), Closed> {
        if self.output.is_empty() {
            return Ok(());
        }
        let held = self.held() + size_of_val(&self.output.splices[..]);
        let mut flushing = pin!(self.output.flush(&mut self.reader.stream));
        if let Poll::Ready(outcome) = std::future::poll_fn(|task| Poll::Ready(flushing.as_mut().poll(task))).await {
            return Ok(outcome?);
        }
        self.account.hold(held + Output::FLUSH_BYTES + UNSENT_BYTES, Some(Instant::now()));
        timeout(self.gate.config.idle_limit, flushing).await.map_err(|_| Closed::Idle)??;
        self.account.hold(held, None);
        Ok(())
    }
}

impl Reader {
    /// Waits until the client has closed its side, as far as that can be seen without taking memory.
    pub async fn closed(&mut self) -> Result<(), Closed> {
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

    async fn read(&mut self) -> Result<(), Closed> {
        self.client_sends = self.stream.read_buf(&mut self.input.buffer).await? > 0;
        Ok(())
    }
}
