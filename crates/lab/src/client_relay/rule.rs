//! The description of a request fault: which requests it hits, and what it does to them.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;

use super::names::{api_name, error_name};
use crate::values::duration_text;

/// A fault that waits for requests of one API. Put it in force with [`Cluster::arm`](crate::Cluster::arm).
///
/// Unless told otherwise, it hits the next such request of any client but the lab's own, once. It displays as
/// `highwater fault` spells it.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct RequestRule {
    pub(crate) filter: Filter,
    pub(crate) action: Action,
}

/// When a rule holds a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    /// The broker has not seen the request.
    Before,
    /// The broker has applied the request, and the client has no answer. For a write that waits for its followers,
    /// this is when the leader has appended it.
    After,
}

/// What becomes of a held request when its callback ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    /// The request or its answer goes on its way.
    Continue,
    /// The connection closes, and the request or its answer is dropped.
    Drop,
}

/// The request that a callback holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HeldRequest {
    /// The `client.id` of its sender.
    pub client_id: String,
    /// The broker that it was sent to.
    pub broker: i32,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Filter {
    pub api: ApiKey,
    pub topic: Option<String>,
    pub client: Option<String>,
    /// How many requests it hits. `None` means all, until it is disarmed.
    pub count: Option<u64>,
    pub skip: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Action {
    LoseReply,
    Fail(ResponseError),
    Delay(Duration),
    Late(Duration),
    Hold(Moment, Callback),
}

#[derive(Clone)]
pub(crate) struct Callback {
    /// What it does, for the rule's text.
    pub name: String,
    /// An error is shown with the fault, and lets the request go on.
    pub run: Arc<dyn Fn(HeldRequest) -> BoxFuture<'static, Result<Release, String>> + Send + Sync>,
}

impl RequestRule {
    /// The broker applies the request, and the connection closes without the answer.
    pub fn lose_reply(api: ApiKey) -> Self {
        Self::new(api, Action::LoseReply)
    }

    /// The client gets this error for each partition or item of the request, and the broker never sees it.
    pub fn fail(api: ApiKey, error: ResponseError) -> Self {
        Self::new(api, Action::Fail(error))
    }

    /// The broker applies the request, and its answer is held for this long.
    pub fn delay(api: ApiKey, delay: Duration) -> Self {
        Self::new(api, Action::Delay(delay))
    }

    /// The connection closes, and the broker gets the request this much later.
    pub fn late(api: ApiKey, delay: Duration) -> Self {
        Self::new(api, Action::Late(delay))
    }

    /// The request or its answer is held while the callback runs, and so are the later requests of its connection. The
    /// callback runs to its end even if the client goes away. It runs on the relays' thread, and must not block.
    pub fn hold<F>(api: ApiKey, moment: Moment, callback: impl Fn(HeldRequest) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Release> + Send + 'static,
    {
        let run = Arc::new(move |request| callback(request).map(Ok).boxed());
        Self::new(api, Action::Hold(moment, Callback { name: "(a callback)".to_owned(), run }))
    }

    /// Hits only requests that name this topic.
    pub fn topic(mut self, topic: impl Into<String>) -> Self {
        self.filter.topic = Some(topic.into());
        self
    }

    /// Hits only requests with this `client.id`.
    pub fn client(mut self, client_id: impl Into<String>) -> Self {
        self.filter.client = Some(client_id.into());
        self
    }

    /// Hits this many requests.
    pub fn count(mut self, count: u64) -> Self {
        self.filter.count = Some(count);
        self
    }

    /// Hits every request, until it is disarmed or healed.
    pub fn always(mut self) -> Self {
        self.filter.count = None;
        self
    }

    /// Lets this many matching requests pass first.
    pub fn skip(mut self, skip: u64) -> Self {
        self.filter.skip = skip;
        self
    }

    pub(crate) fn new(api: ApiKey, action: Action) -> Self {
        Self { filter: Filter::new(api), action }
    }
}

impl Filter {
    pub fn new(api: ApiKey) -> Self {
        Self { api, topic: None, client: None, count: Some(1), skip: 0 }
    }
}

impl fmt::Display for RequestRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let filter = &self.filter;
        let api = api_name(filter.api);
        match &self.action {
            Action::LoseReply => write!(f, "lose-reply {api}{filter}"),
            Action::Fail(error) => write!(f, "fail {api} {}{filter}", error_name(*error)),
            Action::Delay(delay) => write!(f, "delay {api} --delay {}{filter}", duration_text(*delay)),
            Action::Late(delay) => write!(f, "late {api} --delay {}{filter}", duration_text(*delay)),
            Action::Hold(moment, callback) => write!(f, "on {api} --{moment}{filter} {}", callback.name),
        }
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Before => "before",
            Self::After => "after",
        })
    }
}

/// Shows the options that differ from their defaults, each after a space.
impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(topic) = &self.topic {
            write!(f, " --topic {}", topic.escape_debug())?;
        }
        if let Some(client) = &self.client {
            write!(f, " --client {}", client.escape_debug())?;
        }
        if self.skip > 0 {
            write!(f, " --skip {}", self.skip)?;
        }
        match self.count {
            Some(1) => Ok(()),
            Some(count) => write!(f, " --count {count}"),
            None => write!(f, " --count all"),
        }
    }
}

impl fmt::Debug for Callback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl PartialEq for Callback {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.run, &other.run)
    }
}
