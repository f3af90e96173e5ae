//! Relays between plain sockets.

use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use super::hello::{self, CallerKind};
use super::{Caller, LinkFault, Network};

/// How long a test listens to make sure of silence.
const QUIET: Duration = Duration::from_millis(100);

/// Node 1 calls node 2.
struct Cable {
    network: Network,
    address: String,
    listener: TcpListener,
}

impl Cable {
    async fn new(caller: Caller) -> Self {
        let network = Network::start().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = network.relay(caller, 2, listener.local_addr().unwrap().port()).unwrap();
        Self { network, address, listener }
    }

    async fn dial(&self, first: &[u8]) -> TcpStream {
        let mut socket = TcpStream::connect(&self.address).await.unwrap();
        socket.write_all(first).await.unwrap();
        socket
    }

    async fn pair(&self) -> (TcpStream, TcpStream) {
        (self.dial(b"").await, self.listener.accept().await.unwrap().0)
    }

    fn set(&self, links: &[(i32, i32)], fault: LinkFault) {
        self.network.change(|all| *all = links.iter().map(|&link| (link, fault)).collect());
    }

    fn heal(&self) {
        self.network.change(|all| all.clear());
    }
}

async fn is_silent(socket: &mut TcpStream) -> bool {
    timeout(QUIET, socket.read_u8()).await.is_err()
}

async fn rest(socket: &mut TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    timeout(Duration::from_secs(60), socket.read_to_end(&mut bytes)).await.unwrap().unwrap();
    bytes
}

/// Returns the start of a follower's stream.
fn greeting(follower: u8) -> Vec<u8> {
    call(b"\0\0\0\0\x63\x0a\x07\x0a\x03a", &[b'b', b'c', 0x10, follower])
}

/// Returns the start of a stream of transaction calls to broker 2, under broker epoch 9, with stream number 5.
fn transaction_greeting(sender: u8) -> Vec<u8> {
    call(b"\0\0\0\0\x0f\x0a\x0d\x0a\x03a", &[b'b', b'c', 0x10, sender, 0x18, 9, 0x20, 5, 0x28, 2])
}

fn repair_request(caller: u8) -> Vec<u8> {
    let partition = [&[0x09][..], &[7; 8], &[0x11], &[7; 8]].concat();
    call(b"\0\0\0\0\x18\x0a\x12", &[&partition[..], &[0x18, 9, 0x28, caller]].concat())
}

/// Returns a preface, an empty SETTINGS frame, and the start of a message in two DATA frames.
fn call(first: &[u8], second: &[u8]) -> Vec<u8> {
    let frame = |kind, payload: &[u8]| [&[0, 0, payload.len() as u8, kind, 0, 0, 0, 0, 1], payload].concat();
    let frames = [frame(4, b""), frame(0, first), frame(0, second)];
    [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(), frames.concat()].concat()
}

#[tokio::test]
async fn more_than_the_relay_holds_arrives_whole_and_then_the_close() {
    let cable = Cable::new(Caller::Node(1)).await;
    let (mut near, mut far) = cable.pair().await;
    let sent: Vec<u8> = (0..251).collect::<Vec<_>>().repeat(100_000);
    let send = async {
        near.write_all(&sent).await.unwrap();
        drop(near);
    };
    assert!(tokio::join!(send, rest(&mut far)).1 == sent);
}

#[tokio::test]
async fn a_one_way_cut_holds_bytes_back_until_it_heals() {
    let cable = Cable::new(Caller::Node(1)).await;
    let (mut near, mut far) = cable.pair().await;
    cable.set(&[(1, 2)], LinkFault::Cut);
    near.write_u8(7).await.unwrap();
    far.write_u8(8).await.unwrap();
    assert_eq!(near.read_u8().await.unwrap(), 8);
    assert!(is_silent(&mut far).await);
    cable.heal();
    assert_eq!(far.read_u8().await.unwrap(), 7);
}

#[tokio::test]
async fn a_close_does_not_cross_a_cut() {
    let cable = Cable::new(Caller::Node(1)).await;
    let (near, mut far) = cable.pair().await;
    cable.set(&[(1, 2)], LinkFault::Cut);
    drop(near);
    for _ in 0..3 {
        far.write_u8(7).await.unwrap();
        assert!(is_silent(&mut far).await);
    }
    cable.heal();
    assert_eq!(rest(&mut far).await, b"");
}

#[tokio::test]
async fn a_call_that_is_given_up_during_a_cut_never_arrives() {
    let cable = Cable::new(Caller::Node(1)).await;
    cable.set(&[(2, 1)], LinkFault::Cut);
    let mut given_up = cable.dial(b"first").await;
    given_up.shutdown().await.unwrap();
    assert_eq!(rest(&mut given_up).await, b"");
    let _patient = cable.dial(b"second").await;
    assert!(timeout(QUIET, cable.listener.accept()).await.is_err());
    cable.heal();
    assert_eq!(cable.listener.accept().await.unwrap().0.read_u8().await.unwrap(), b's');
}

#[tokio::test]
async fn a_slow_link_delays_and_healing_releases_what_it_holds() {
    let cable = Cable::new(Caller::Node(1)).await;
    let (mut near, mut far) = cable.pair().await;
    cable.set(&[(1, 2)], LinkFault::Slow(QUIET));
    let began = Instant::now();
    near.write_u8(7).await.unwrap();
    assert_eq!(far.read_u8().await.unwrap(), 7);
    assert!(began.elapsed() >= QUIET);
    cable.set(&[(1, 2)], LinkFault::Slow(Duration::from_secs(3600)));
    near.write_u8(8).await.unwrap();
    assert!(is_silent(&mut far).await);
    cable.heal();
    assert_eq!(far.read_u8().await.unwrap(), 8);
}

#[tokio::test]
async fn a_shared_relay_cuts_one_follower_and_neither_another_nor_a_client() {
    let cable = Cable::new(Caller::Broker).await;
    cable.set(&[(1, 2), (2, 1)], LinkFault::Cut);
    let _cut_off = cable.dial(&greeting(1)).await;
    for first in [greeting(3), b"\0\0\0\x20".to_vec()] {
        drop(cable.dial(&first).await);
        assert_eq!(rest(&mut cable.listener.accept().await.unwrap().0).await, first);
    }
}

#[tokio::test]
async fn a_shared_relay_holds_the_transaction_calls_of_a_broker_that_is_cut_off() {
    let cable = Cable::new(Caller::Broker).await;
    cable.set(&[(1, 2)], LinkFault::Cut);
    let _cut_off = cable.dial(&transaction_greeting(1)).await;
    drop(cable.dial(&transaction_greeting(3)).await);
    assert_eq!(rest(&mut cable.listener.accept().await.unwrap().0).await, transaction_greeting(3));
    assert!(timeout(QUIET, cable.listener.accept()).await.is_err());
    cable.heal();
    assert_eq!(cable.listener.accept().await.unwrap().0.read_u8().await.unwrap(), b'P');
}

#[test]
fn a_greeting_is_not_judged_before_it_is_whole() {
    for whole in [greeting(42), transaction_greeting(42), repair_request(42)] {
        assert!((0..whole.len()).all(|length| hello::read(&whole[..length]).is_none()));
        assert_eq!(hello::read(&whole), Some(CallerKind::Broker(42)));
    }
}
