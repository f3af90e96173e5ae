//! The clients of a run. Each is a task that uses the Rust client, and tells the history what it did and saw.

mod group;
mod isr_probe;
mod offline_partitions;
mod operator;
mod producer;
mod raw_request;
mod reader;
mod transactions;

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use highwater_client::consumer::{ConsumerBuilder, GroupProtocol};
use highwater_client::producer::ProducerBuilder;
use highwater_client::{Admin, Consumer, IsolationLevel, Producer};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

pub use self::offline_partitions::reported_losses;
pub use self::operator::{create_topics, list_replicas};
pub use self::producer::decode_id;
pub use self::reader::read_everything;
use super::faults::Losses;
use super::history::History;
use super::{Plan, pick};
use crate::cluster::network::Network;
use crate::cluster::{broker_address, dialer, ip};

/// The clients run on the machines that nodes with these ids would have.
pub const CLIENT_HOSTS: [u8; 3] = [101, 102, 103];
/// The checks run on this machine, whose links never have a fault.
const CHECKER_HOST: u8 = 100;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);
const API_TIMEOUT: Duration = Duration::from_secs(10);
/// Only a refresh gets a consumer away from a leader that does not know that it is replaced.
const METADATA_MAX_AGE_MILLIS: &str = "10000";
const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// What all clients share.
pub struct Context {
    pub plan: Plan,
    pub history: History,
    pub stop: CancellationToken,
    network: Network,
}

/// One client's own name, machine and random numbers.
struct Client {
    context: Arc<Context>,
    name: String,
    host: u8,
    random: Rng,
}

/// Starts the clients of the plan. They end once the context's `stop` is cancelled.
pub fn start(context: &Arc<Context>, runtime: &Handle, random: &mut Rng) -> Vec<JoinHandle<()>> {
    let workload = &context.plan.workload;
    let mut client = |role: &str, number: usize| {
        let host = pick(random, &CLIENT_HOSTS);
        Client { context: context.clone(), name: format!("{role}-{number}"), host, random: random.fork() }
    };
    let mut tasks = Vec::new();
    for number in 0..workload.idempotent_producers {
        tasks.push(runtime.spawn(producer::run(client("producer", number), true)));
    }
    for number in 0..workload.unsafe_producers {
        tasks.push(runtime.spawn(producer::run(client("unsafe-producer", number), false)));
    }
    for number in 0..workload.transactional_producers {
        tasks.push(runtime.spawn(transactions::run(client("transactions", number))));
    }
    tasks.push(runtime.spawn(reader::run(client("reader", 0), IsolationLevel::ReadUncommitted)));
    if workload.transactional_producers > 0 {
        tasks.push(runtime.spawn(reader::run(client("reader", 1), IsolationLevel::ReadCommitted)));
    }
    for number in 0..workload.classic_members {
        tasks.push(runtime.spawn(group::run(client("classic-member", number), GroupProtocol::Classic)));
    }
    for number in 0..workload.consumer_protocol_members {
        tasks.push(runtime.spawn(group::run(client("consumer-member", number), GroupProtocol::Consumer)));
    }
    if workload.operator {
        tasks.push(runtime.spawn(operator::run(client("operator", 0))));
    }
    if context.plan.losses != Losses::WithinPromise {
        runtime.spawn(offline_partitions::force_elections(client("operator", 1)));
    }
    for &broker in &context.plan.layout.brokers {
        runtime.spawn(isr_probe::run(context.clone(), broker));
    }
    tasks
}

impl Context {
    pub fn new(plan: Plan, history: History, network: Network) -> Self {
        Self { plan, history, stop: CancellationToken::new(), network }
    }
}

/// Gives a builder of the Rust client what all three kinds need.
macro_rules! builder {
    ($kind:ident, $client:expr) => {{
        let brokers = $client.context.plan.layout.brokers.iter();
        let addresses = Vec::from_iter(brokers.map(|&id| broker_address(id).to_string()));
        let net = $client.context.network.interface(ip($client.host));
        $kind::builder(addresses.join(","))
            .client_id(&$client.name)
            .connect_timeout(CONNECT_TIMEOUT)
            .request_timeout(REQUEST_TIMEOUT)
            .dialer(dialer(net))
            .set("metadata.max.age.ms", METADATA_MAX_AGE_MILLIS)
            .expect("the setting is valid")
    }};
}

impl Client {
    fn checker(context: Arc<Context>) -> Self {
        Self { context, name: "checker".to_owned(), host: CHECKER_HOST, random: Rng::with_seed(0) }
    }

    fn history(&self) -> &History {
        &self.context.history
    }

    fn is_stopped(&self) -> bool {
        self.context.stop.is_cancelled()
    }

    fn producer(&self) -> ProducerBuilder {
        builder!(Producer, self).max_block(API_TIMEOUT)
    }

    fn consumer(&self) -> ConsumerBuilder {
        builder!(Consumer, self).api_timeout(API_TIMEOUT).auto_commit(false)
    }

    fn admin(&self) -> Admin {
        builder!(Admin, self).api_timeout(API_TIMEOUT).build().expect("the settings are valid")
    }
}
