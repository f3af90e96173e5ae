//! The network between the nodes: TCP relays on loopback, whose links can be cut and slowed.
//!
//! Each node gets its own relay to each controller, so those relays know the caller. All brokers that call another
//! share one relay to it, which learns the caller from the first message.

mod hello;
mod relay;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;

use crate::Error;
use crate::ports::Port;
use crate::values::duration_text;

/// The faulty links, by sender and receiver.
pub(crate) type Links = BTreeMap<(i32, i32), LinkFault>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkFault {
    Cut,
    Slow(Duration),
}

impl LinkFault {
    /// Returns the fault as `highwater fault` spells it.
    pub fn text(self, from: &str, to: &str, one_way: bool) -> String {
        let direction = if one_way { " --one-way" } else { "" };
        match self {
            Self::Cut => format!("cut {from} {to}{direction}"),
            Self::Slow(delay) => format!("slow {from} {to} --delay {}{direction}", duration_text(delay)),
        }
    }
}

/// Who dials a relay.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Caller {
    Node(i32),
    /// Any broker, which identifies itself in its `Hello`.
    Broker,
}

#[derive(Debug)]
pub(crate) struct Network {
    links: watch::Sender<Links>,
    /// The relays have their own thread, so that a test which blocks its runtime does not stall every link.
    runtime: Option<Runtime>,
}

impl Network {
    pub fn start() -> Result<Self, Error> {
        // Each connection between two nodes takes two descriptors here.
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        let runtime = Builder::new_multi_thread().worker_threads(1).thread_name("relays").enable_all().build();
        Ok(Self { links: watch::Sender::default(), runtime: Some(runtime.map_err(Error::io("start the relays"))?) })
    }

    /// Opens a relay to the node `callee`, which listens at `port`. Returns the relay's `host:port`.
    pub fn relay(&self, caller: Caller, callee: i32, port: u16) -> Result<String, Error> {
        let runtime = self.runtime.as_ref().expect("only drop takes it");
        let _context = runtime.enter();
        let own = Port::free()?;
        let address = format!("127.0.0.1:{}", own.number);
        let listener = own.listen()?.try_into().map_err(Error::io("open a relay"))?;
        runtime.spawn(relay::Relay { caller, callee, port, links: self.links.subscribe() }.run(listener));
        Ok(address)
    }

    /// Opens the relay through which all brokers reach the broker `callee`. It refuses connections while that has no
    /// process, as the broker's own port does. A controller that is refused there fences the broker at once.
    pub fn broker_relay(&self, callee: i32, port: u16, process: watch::Receiver<Option<Pid>>) -> Result<String, Error> {
        let runtime = self.runtime.as_ref().expect("only drop takes it");
        let own = Port::free()?;
        let address = format!("127.0.0.1:{}", own.number);
        let relay = relay::Relay { caller: Caller::Broker, callee, port, links: self.links.subscribe() };
        runtime.spawn(relay.run_while_callee_runs(own, process));
        Ok(address)
    }

    pub fn links(&self) -> Links {
        self.links.borrow().clone()
    }

    /// Changes the links. The change applies to every byte that is sent after this returns.
    pub fn change(&self, change: impl FnOnce(&mut Links)) {
        self.links.send_modify(change);
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        // An ordinary drop would panic inside another runtime.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
