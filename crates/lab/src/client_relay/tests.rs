//! The relays before a stand-in broker that the test drives, and the responses that `fail` makes up.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use highwater_wire::HasLayout;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::*;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

use super::error_response::error_response;
use super::request::Request;
use super::*;
use crate::network::LinkFault;
use crate::ports::Port;
use crate::probe::topic_name;

const LIMIT: Duration = Duration::from_secs(20);
/// How long nothing must arrive for a test to take it that nothing will.
const SILENCE: Duration = Duration::from_millis(150);
const HOUR: Duration = Duration::from_secs(3600);

struct Site {
    relays: ClientRelays,
    port: Port,
    broker: TcpListener,
    seen: Arc<Seen>,
    _thread: RelayThread,
}

#[derive(Default)]
struct Seen(Mutex<Vec<Exchange>>);

impl ExchangeObserver for Seen {
    fn observe(&self, exchange: &Exchange) {
        self.0.lock().push(exchange.clone());
    }
}

impl Site {
    fn new() -> Self {
        let broker = TcpListener::from_std(Port::free().unwrap().listen().unwrap()).unwrap();
        let port = Port::free().unwrap();
        let route = Route { broker: 1, port: port.number, broker_port: broker.local_addr().unwrap().port() };
        let (relays, _thread) = ClientRelays::start(&[route]).unwrap();
        let seen = Arc::<Seen>::default();
        relays.state.observers.write().push(seen.clone());
        Self { relays, port, broker, seen, _thread }
    }

    /// Returns the client's end of a connection, and the broker's.
    async fn connect(&self) -> (TcpStream, TcpStream) {
        let connect = async {
            let mut client = loop {
                match TcpStream::connect((Ipv4Addr::LOCALHOST, self.port.number)).await {
                    Ok(client) => break client,
                    Err(_) => sleep(Duration::from_millis(5)).await,
                }
            };
            let hello = frame("highwater-lab", 0, &ApiVersionsRequest::default());
            client.write_all(&hello).await.unwrap();
            // The relay's own look at the port is a connection too, but an empty one.
            loop {
                let (mut broker, _) = self.broker.accept().await.unwrap();
                if read(&mut broker).await.is_some() {
                    broker.write_all(&reply(0)).await.unwrap();
                    read(&mut client).await.unwrap();
                    return (client, broker);
                }
            }
        };
        timeout(LIMIT, connect).await.unwrap()
    }

    fn arm(&self, rule: RequestRule) -> ArmedFault {
        self.relays.state.faults.arm(rule)
    }

    /// Waits for so many writes to end, and returns the outcome of each and whether the broker got it.
    async fn outcomes(&self, count: usize) -> Vec<(Outcome, bool)> {
        let wait = async {
            loop {
                let seen = self.seen.0.lock().clone();
                let writes = seen.iter().filter(|exchange| exchange.api_key == 0);
                let outcomes: Vec<_> = writes.map(|it| (it.outcome, it.delivered_at.is_some())).collect();
                if outcomes.len() >= count {
                    return outcomes;
                }
                sleep(Duration::from_millis(5)).await;
            }
        };
        timeout(LIMIT, wait).await.unwrap()
    }
}

fn frame<R: kafka_protocol::protocol::Request + HasLayout>(client: &str, version: i16, request: &R) -> Bytes {
    let mut frame = BytesMut::new();
    highwater_wire::encode_request(&mut frame, 7, client, version, request).unwrap();
    frame.freeze()
}

fn write(client: &str, topic: &str, acks: i16, record_bytes: usize) -> Bytes {
    let data = produce_request::PartitionProduceData::default().with_records(Some(vec![0; record_bytes].into()));
    let topic =
        produce_request::TopicProduceData::default().with_name(topic_name(topic)).with_partition_data(vec![data]);
    let request = ProduceRequest::default().with_transactional_id(Some(TransactionalId("id".into())));
    frame(client, 9, &request.with_acks(acks).with_topic_data(vec![topic]))
}

fn order() -> Bytes {
    write("app", "orders", 1, 10)
}

fn reply(mark: u8) -> Bytes {
    vec![0, 0, 0, 5, 0, 0, 0, 7, mark].into()
}

/// Returns a frame with its size, or `None` at the close.
async fn read(socket: &mut TcpStream) -> Option<Bytes> {
    let size = timeout(LIMIT, socket.read_u32()).await.unwrap().ok()?;
    let mut frame = [&size.to_be_bytes()[..], &vec![0; size as usize]].concat();
    socket.read_exact(&mut frame[4..]).await.ok()?;
    Some(frame.into())
}

async fn is_silent(socket: &TcpStream) -> bool {
    timeout(SILENCE, socket.peek(&mut [0])).await.is_err()
}

#[tokio::test]
async fn a_made_up_answer_keeps_its_place_among_pipelined_ones() {
    let site = Site::new();
    let (mut client, mut broker) = site.connect().await;
    site.arm(RequestRule::fail(ApiKey::Produce, ResponseError::NotEnoughReplicas).topic("other"));
    let unanswered = write("app", "orders", 0, 10);
    client.write_all(&[order(), unanswered.clone(), write("app", "other", 1, 10), order()].concat()).await.unwrap();
    for expected in [order(), unanswered, order()] {
        assert_eq!(read(&mut broker).await, Some(expected));
    }
    assert!(is_silent(&client).await);

    broker.write_all(&[reply(1), reply(2)].concat()).await.unwrap();
    assert_eq!(read(&mut client).await, Some(reply(1)));
    let made_up = read(&mut client).await.unwrap().slice(4..);
    let (_, response) = highwater_wire::decode_response::<ProduceRequest>(made_up, 9).unwrap();
    assert_eq!(response.responses[0].partition_responses[0].error_code, 19);
    assert_eq!(read(&mut client).await, Some(reply(2)));
    let answered = (Outcome::Answered, true);
    assert_eq!(
        site.outcomes(4).await,
        [answered, (Outcome::NoAnswerExpected, true), (Outcome::Injected, false), answered]
    );
}

#[tokio::test]
async fn a_lost_reply_follows_the_earlier_answers_and_stops_the_later_requests() {
    let site = Site::new();
    let (mut client, mut broker) = site.connect().await;
    let fault = site.arm(RequestRule::lose_reply(ApiKey::Produce).skip(1));
    client.write_all(&order().repeat(3)).await.unwrap();
    assert!(read(&mut broker).await.is_some() && read(&mut broker).await.is_some() && is_silent(&broker).await);
    assert_eq!(fault.times_fired(), 0);

    broker.write_all(&[reply(1), reply(2)].concat()).await.unwrap();
    assert_eq!((read(&mut client).await, read(&mut client).await), (Some(reply(1)), None));
    let expected = [(Outcome::Answered, true), (Outcome::FaultClosed, true), (Outcome::FaultClosed, false)];
    assert_eq!(site.outcomes(3).await, expected);
    assert!(fault.times_fired() == 1 && !fault.is_in_force());
}

#[tokio::test]
async fn a_fault_is_not_used_up_by_the_lab_or_by_a_broker_that_dies_first() {
    let site = Site::new();
    let (mut client, mut broker) = site.connect().await;
    let fault = site.arm(RequestRule::lose_reply(ApiKey::Produce));
    client.write_all(&[write("highwater-checker", "orders", 1, 10), order()].concat()).await.unwrap();
    assert!(read(&mut broker).await.is_some() && read(&mut broker).await.is_some());
    broker.write_all(&reply(1)).await.unwrap();
    drop(broker);
    assert_eq!((read(&mut client).await, read(&mut client).await), (Some(reply(1)), None));
    assert_eq!(site.outcomes(2).await[1], (Outcome::BrokerClosed, true));

    let (mut client, mut broker) = site.connect().await;
    client.write_all(&order()).await.unwrap();
    read(&mut broker).await.unwrap();
    broker.write_all(&reply(2)).await.unwrap();
    assert!(read(&mut client).await.is_none() && fault.times_fired() == 1);
}

#[tokio::test]
async fn a_late_request_arrives_after_the_close() {
    let site = Site::new();
    let (mut client, mut broker) = site.connect().await;
    let fault = site.arm(RequestRule::late(ApiKey::Produce, HOUR));
    client.write_all(&order()).await.unwrap();
    assert!(read(&mut client).await.is_none() && is_silent(&broker).await && fault.is_in_force());
    fault.disarm();
    assert_eq!(read(&mut broker).await, Some(order()));
    broker.write_all(&reply(1)).await.unwrap();
    assert_eq!(site.outcomes(1).await, [(Outcome::FaultClosed, true)]);
}

#[tokio::test]
async fn a_callback_runs_between_the_brokers_answer_and_the_clients() {
    for (release, expected) in [(Release::Continue, Some(reply(1))), (Release::Drop, None)] {
        let site = Site::new();
        let (mut client, mut broker) = site.connect().await;
        let go = tokio_util::sync::CancellationToken::new();
        let waiting = go.clone();
        let fault = site.arm(RequestRule::hold(ApiKey::Heartbeat, Moment::After, move |_| {
            let waiting = waiting.clone();
            async move {
                waiting.cancelled().await;
                release
            }
        }));
        client.write_all(&frame("app", 4, &HeartbeatRequest::default())).await.unwrap();
        read(&mut broker).await.unwrap();
        assert!(is_silent(&client).await && fault.times_fired() == 0);
        broker.write_all(&reply(1)).await.unwrap();
        assert!(timeout(LIMIT, fault.fired()).await.unwrap() && is_silent(&client).await);
        go.cancel();
        assert_eq!(read(&mut client).await, expected);
    }
}

#[tokio::test]
async fn a_cut_holds_a_request_until_the_heal_and_drops_it_if_the_client_gives_up() {
    let site = Site::new();
    let (mut patient, mut first) = site.connect().await;
    let (mut impatient, mut second) = site.connect().await;
    let link = ClientLink { client: "app".into(), broker: 1, direction: Direction::ToBroker };
    site.relays.state.links.change(|links| _ = links.insert(link, LinkFault::Cut));
    patient.write_all(&order()).await.unwrap();
    impatient.write_all(&order()).await.unwrap();
    drop(impatient);
    assert_eq!(site.outcomes(1).await, [(Outcome::ClientClosed, false)]);
    assert!(is_silent(&first).await && is_silent(&second).await);

    site.relays.state.links.change(|links| links.clear());
    assert_eq!((read(&mut first).await, read(&mut second).await), (Some(order()), None));
}

#[tokio::test]
async fn a_client_that_has_closed_its_own_side_is_still_answered() {
    let site = Site::new();
    let (mut client, mut broker) = site.connect().await;
    client.write_all(&order()).await.unwrap();
    client.shutdown().await.unwrap();
    assert_eq!((read(&mut broker).await, read(&mut broker).await), (Some(order()), None));
    broker.write_all(&reply(1)).await.unwrap();
    assert_eq!(read(&mut client).await, Some(reply(1)));
}

#[tokio::test]
async fn what_is_no_request_passes_as_it_is() {
    let site = Site::new();
    for noise in [&b"\x16\x03\x01\x02\x00hello"[..], b"\xff\xff\xff\xff", b"\0\0\0\0", b"\0\0\0\x05\0a\0pw"] {
        let (mut client, mut broker) = site.connect().await;
        let mut received = vec![0; noise.len()];
        client.write_all(noise).await.unwrap();
        timeout(LIMIT, broker.read_exact(&mut received)).await.unwrap().unwrap();
        assert_eq!(received, noise);
        broker.write_all(noise).await.unwrap();
        drop(broker);
        received.clear();
        timeout(LIMIT, client.read_to_end(&mut received)).await.unwrap().unwrap();
        assert_eq!(received, noise);
    }
}

#[tokio::test]
async fn a_sender_has_to_wait_for_a_broker_that_does_not_answer() {
    let site = Site::new();
    let (mut client, mut broker) = site.connect().await;
    let _reading = tokio::spawn(async move { tokio::io::copy(&mut broker, &mut tokio::io::sink()).await });
    let request = write("app", "orders", 1, 1 << 20);
    let mut sent = 0;
    while timeout(4 * SILENCE, client.write_all(&request)).await.is_ok() {
        sent += 1;
        assert!(sent < 64, "the relay holds over 64 MiB");
    }
}

#[tokio::test]
async fn the_connections_of_a_relay_share_a_bound_which_holds_up_no_small_request() {
    let site = Site::new();
    let mut connections = Vec::new();
    for _ in 0..4 {
        connections.push(site.connect().await);
    }
    // The relay sets memory aside for a whole frame once its start has come, and three of these exceed its pool.
    let start = [&(100_u32 << 20).to_be_bytes()[..], &[0; 32 << 10]].concat();
    let (mut client, mut broker) = connections.pop().unwrap();
    for (sender, _) in &mut connections {
        sender.write_all(&start).await.unwrap();
    }
    sleep(SILENCE).await;
    let large = write("app", "orders", 1, 70 << 10);
    client.write_all(&[order(), large.clone()].concat()).await.unwrap();
    assert_eq!(read(&mut broker).await, Some(order()));
    assert!(is_silent(&broker).await);
    drop(connections);
    assert_eq!(read(&mut broker).await, Some(large));
}

#[tokio::test]
async fn a_fault_hits_the_partitions_that_a_fetch_leaves_to_its_session() {
    use fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};
    let site = Site::new();
    let (mut client, mut broker) = site.connect().await;
    let partitions = (0..3).map(|index| FetchPartition::default().with_partition(index)).collect();
    let orders = FetchTopic::default().with_topic(topic_name("orders")).with_partitions(partitions);
    let full = FetchRequest::default().with_session_epoch(0).with_topics(vec![orders]);
    client.write_all(&frame("app", 12, &full)).await.unwrap();
    read(&mut broker).await.unwrap();
    let mut opened = BytesMut::new();
    highwater_wire::encode_response(&mut opened, 7, 12, &FetchResponse::default().with_session_id(41)).unwrap();
    broker.write_all(&opened).await.unwrap();
    read(&mut client).await.unwrap();

    site.arm(RequestRule::fail(ApiKey::Fetch, ResponseError::FencedLeaderEpoch).topic("orders"));
    let forgotten = ForgottenTopic::default().with_topic(topic_name("orders")).with_partitions(vec![1]);
    let next = FetchRequest::default().with_session_id(41).with_session_epoch(1);
    client.write_all(&frame("app", 12, &next.with_forgotten_topics_data(vec![forgotten]))).await.unwrap();
    let made_up = read(&mut client).await.unwrap().slice(4..);
    let (_, response) = highwater_wire::decode_response::<FetchRequest>(made_up, 12).unwrap();
    let errors = Vec::from_iter(response.responses[0].partitions.iter().map(|it| (it.partition_index, it.error_code)));
    assert_eq!((response.session_id, errors), (41, vec![(0, 74), (2, 74)]));
}

#[tokio::test]
async fn the_port_refuses_connections_once_the_broker_is_gone() {
    let site = Site::new();
    let (mut client, broker) = site.connect().await;
    drop((site.broker, broker));
    assert_eq!(read(&mut client).await, None);
    assert!(TcpStream::connect((Ipv4Addr::LOCALHOST, site.port.number)).await.is_err());
}

#[test]
fn a_request_by_id_names_the_topic_that_metadata_gave_that_id() {
    let id = |number: u8| format!("{number:032}").parse().unwrap();
    let topic = metadata_response::MetadataResponseTopic::default().with_name(Some(topic_name("orders")));
    let mut response = BytesMut::new();
    let listed = MetadataResponse::default().with_topics(vec![topic.with_topic_id(id(1))]);
    highwater_wire::encode_response(&mut response, 0, 12, &listed).unwrap();
    let metadata = MetadataCache::default();
    metadata.learn(response.freeze().slice(4..), 12);
    for (number, expected) in [(1, true), (2, false)] {
        let fetched = fetch_request::FetchTopic::default().with_partitions(vec![Default::default()]);
        let fetch = FetchRequest::default().with_topics(vec![fetched.with_topic_id(id(number))]);
        let written = produce_request::TopicProduceData::default().with_topic_id(id(number));
        let committed = offset_commit_request::OffsetCommitRequestTopic::default().with_topic_id(id(number));
        let asked = offset_fetch_request::OffsetFetchRequestTopics::default().with_topic_id(id(number));
        let group = offset_fetch_request::OffsetFetchRequestGroup::default().with_topics(Some(vec![asked]));
        for frame in [
            frame("app", 16, &fetch),
            frame("app", 13, &ProduceRequest::default().with_topic_data(vec![written])),
            frame("app", 10, &OffsetCommitRequest::default().with_topics(vec![committed])),
            frame("app", 10, &OffsetFetchRequest::default().with_groups(vec![group])),
        ] {
            let request = Request::parse(&frame).unwrap();
            assert_eq!(metadata.names_topic(&request, "orders"), expected);
            let response = error_response(&request, ResponseError::NotCoordinator, &metadata).unwrap();
            assert!(response.windows(16).any(|bytes| bytes == uuid::Uuid::as_bytes(&id(number))), "{request:?}");
        }
    }
}

#[test]
fn every_version_of_every_api_has_a_well_formed_error_response() {
    fn check<R: kafka_protocol::protocol::Request<Response: HasLayout> + HasLayout + Default>() {
        let api = highwater_wire::api::find(R::KEY).unwrap();
        // A request for all topics, or for none, has nothing that could carry the error.
        for version in (api.min..=api.max).filter(|_| api.key != ApiKey::Metadata) {
            let request = Request::parse(&frame("app", version, &R::default())).unwrap();
            let response = error_response(&request, ResponseError::NotCoordinator, &MetadataCache::default());
            let response = response.unwrap_or_else(|| panic!("{:?} {version} has no response", api.key));
            let decoded = highwater_wire::decode_response::<R>(response.slice(4..), version);
            assert_eq!(decoded.ok().map(|(correlation_id, _)| correlation_id), Some(7), "{:?} {version}", api.key);
        }
    }
    macro_rules! check_all {
        ($($request:ident)*) => { $(check::<$request>();)* };
    }
    highwater_wire::with_request_types!(check_all);
}
