//! One client's connection. Requests are answered in order. Produce requests are appended without waiting for earlier
//! ones to be acknowledged, and every other request has the connection to itself.

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use highwater_wire::{RequestHeader, WireError};
use kafka_protocol::messages::ApiKey;
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::input::Input;
use super::{Gate, Output};
use crate::api::{self, Caller, Pipeline};
use crate::error::PartitionError;

/// How long a request is still worked on after its client has closed its side.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum Closed {
    #[error("the client has closed it")]
    ByClient,
    #[error("it has made no progress for connections.max.idle.ms")]
    Idle,
    #[error("a request declares {declared} bytes, and socket.request.max.bytes is {limit}")]
    FrameSize { declared: i32, limit: usize },
    /// Such a producer reads no response, so this is the only way to make it look up the leader again.
    #[error("a write with acks=0 has failed: {0}")]
    UnacknowledgedWrite(PartitionError),
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub struct Connection {
    caller: Caller,
    idle_limit: Duration,
    input: Input,
    output: Output,
    pipeline: Pipeline,
    /// What comes after the produce requests in the pipeline: another kind of request, or the end.
    next: Option<Result<(RequestHeader, Bytes), Closed>>,
    client_sends: bool,
}

impl Connection {
    pub fn new(caller: Caller, gate: &Gate) -> Self {
        Self {
            caller,
            idle_limit: gate.idle_limit,
            input: Input::new(gate.max_request_bytes),
            output: Output::default(),
            pipeline: Pipeline::default(),
            next: None,
            client_sends: true,
        }
    }

    pub async fn run(&mut self, socket: &mut TcpStream) -> Result<Infallible, Closed> {
        let (mut reader, mut writer) = socket.split();
        let mut last_active = Instant::now();
        // One timer for the idle limit and for every produce timeout. It is moved only to fire sooner, which is rare.
        let mut timer = pin!(sleep(self.idle_limit));
        loop {
            self.take_requests();
            self.pipeline.write_ready(&self.caller, &mut self.output.buffer)?;
            self.flush(&mut writer).await?;
            if self.pipeline.is_empty()
                && let Some(next) = self.next.take()
            {
                let (header, body) = next?;
                let began = Instant::now();
                self.answer(&header, body, &mut reader).await?;
                self.caller.context.request_times.record(header.api_key, began.elapsed());
                self.flush(&mut writer).await?;
                last_active = Instant::now();
                continue;
            }
            let takes_more = self.next.is_none() && self.pipeline.has_room();
            if takes_more && !(self.client_sends && self.input.wants_more()) {
                continue;
            }
            let deadline = self.pipeline.deadline().unwrap_or(last_active + self.idle_limit);
            if deadline < timer.deadline() {
                timer.as_mut().reset(deadline);
            }
            tokio::select! {
                biased;
                () = self.pipeline.first_confirmed(), if !self.pipeline.is_empty() => {}
                more = self.input.fill(&mut reader), if takes_more => self.client_sends = more?,
                () = &mut timer => {
                    let now = Instant::now();
                    if self.pipeline.is_empty() && now >= deadline {
                        return Err(Closed::Idle);
                    }
                    self.pipeline.expire(now);
                    timer.set(sleep_until(last_active.max(now) + self.idle_limit));
                    continue;
                }
            }
            last_active = Instant::now();
        }
    }

    /// Appends all the produce requests that have arrived, together.
    fn take_requests(&mut self) {
        while self.next.is_none() && self.pipeline.has_room() {
            match self.take_request() {
                Ok(true) => {}
                Ok(false) if self.client_sends => break,
                Ok(false) => self.next = Some(Err(Closed::ByClient)),
                Err(closed) => self.next = Some(Err(closed)),
            }
        }
        if let Err(error) = self.pipeline.append() {
            self.next = Some(Err(Closed::UnacknowledgedWrite(error)));
        }
    }

    fn take_request(&mut self) -> Result<bool, Closed> {
        let Some(mut frame) = self.input.next_frame()? else { return Ok(false) };
        let header = RequestHeader::parse(&mut frame)?;
        if header.api_key == ApiKey::Produce as i16 {
            self.pipeline.stage(&self.caller, &header, frame)?;
        } else {
            self.next = Some(Ok((header, frame.freeze())));
        }
        Ok(true)
    }

    /// A fetch or a join may wait for a long time, and should not outlast a client that has gone.
    async fn answer(&mut self, header: &RequestHeader, body: Bytes, reader: &mut ReadHalf<'_>) -> Result<(), Closed> {
        let gone = async {
            while self.client_sends && self.input.wants_more() {
                self.client_sends = self.input.fill(reader).await?;
            }
            if self.client_sends {
                std::future::pending().await
            } else {
                sleep(LINGER).await
            }
            Err(Closed::ByClient)
        };
        tokio::select! {
            biased;
            answered = api::answer(&self.caller, header, body, &mut self.output) => Ok(answered?),
            closed = gone => closed,
        }
    }

    /// Nothing is read meanwhile, so a client that does not read its responses holds up only itself.
    async fn flush(&mut self, writer: &mut WriteHalf<'_>) -> Result<(), Closed> {
        if !self.output.is_empty() {
            timeout(self.idle_limit, self.output.flush(writer)).await.map_err(|_| Closed::Idle)??;
        }
        Ok(())
    }
}
