//! A network in memory. A connection has a bounded buffer in each direction and closes when one end is dropped. A port
//! without a listener refuses connections. Links between machines can be slow or cut, in each direction.

mod connection;
mod socket;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use highwater_env::net::Net;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use self::connection::Connection;
use self::socket::{Endpoint, Interface};
use super::host::Halt;

type Incoming = (Endpoint, SocketAddr);

#[derive(Clone, Default)]
pub struct Network(Arc<Mutex<State>>);

/// What is wrong with the link from one machine to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkFault {
    /// Nothing arrives until the fault ends. Then everything does, as TCP would send it again.
    Cut,
    /// Each packet takes up to this long.
    Delay(Duration),
    /// New connections are refused.
    Refuse,
}

#[derive(Default)]
struct State {
    links: Links,
    listeners: BTreeMap<SocketAddr, mpsc::UnboundedSender<Incoming>>,
    connections: BTreeMap<u64, Connection>,
    connections_opened: u64,
    /// A checksum of everything that was sent, with its time and its connection.
    checksum: u32,
}

struct Links {
    now: Duration,
    faults: Vec<(IpAddr, IpAddr, LinkFault)>,
    powered_off: BTreeSet<IpAddr>,
    /// A packet on a healthy link takes up to this long.
    latency: Duration,
    random: Rng,
}

impl Network {
    pub fn interface(&self, ip: IpAddr) -> Arc<dyn Net> {
        self.process_interface(ip, Halt::default())
    }

    /// Returns an interface that sends nothing once `halt` is set.
    pub fn process_interface(&self, ip: IpAddr, halt: Halt) -> Arc<dyn Net> {
        Arc::new(Interface { network: self.clone(), ip, halt })
    }

    pub fn set_latency(&self, latency: Duration, random: Rng) {
        let links = &mut self.0.lock().links;
        links.latency = latency;
        links.random = random;
    }

    pub fn add_fault(&self, from: IpAddr, to: IpAddr, fault: LinkFault) {
        self.0.lock().links.faults.push((from, to, fault));
    }

    /// Undoes one call of [`add_fault`](Self::add_fault).
    pub fn remove_fault(&self, from: IpAddr, to: IpAddr, fault: LinkFault) {
        let faults = &mut self.0.lock().links.faults;
        let index = faults.iter().position(|each| *each == (from, to, fault)).expect("the fault was added");
        faults.remove(index);
    }

    /// Resets each connection between two machines for which `is_chosen` holds. What is under way is lost.
    pub fn reset(&self, mut is_chosen: impl FnMut([IpAddr; 2]) -> bool) {
        let connections = &mut self.0.lock().connections;
        connections.values_mut().filter(|connection| is_chosen(connection.ips())).for_each(Connection::reset);
    }

    /// Closes a machine's sockets, as the kernel does when its process ends.
    pub fn close_all(&self, ip: IpAddr) {
        let State { listeners, connections, links, .. } = &mut *self.0.lock();
        listeners.retain(|address, _| address.ip() != ip);
        for connection in connections.values_mut() {
            connection.sides_at(ip).for_each(|side| connection.close(side, links));
        }
    }

    /// Makes a machine silent. Its peers learn that their connections are gone only when they send after its return.
    pub fn power_off(&self, ip: IpAddr) {
        let State { connections, links, .. } = &mut *self.0.lock();
        links.powered_off.insert(ip);
        for connection in connections.values_mut() {
            connection.sides_at(ip).for_each(|side| connection.forget(side));
        }
    }

    pub fn power_on(&self, ip: IpAddr) {
        self.0.lock().links.powered_off.remove(&ip);
    }

    /// Delivers the packets that are due by `now`.
    pub fn advance_to(&self, now: Duration) {
        let State { connections, links, .. } = &mut *self.0.lock();
        links.now = now;
        connections.retain(|_, connection| {
            connection.deliver(links);
            connection.is_in_use()
        });
    }

    pub fn checksum(&self) -> u32 {
        self.0.lock().checksum
    }
}

impl Default for Links {
    fn default() -> Self {
        Self {
            now: Duration::ZERO,
            faults: Vec::new(),
            powered_off: BTreeSet::new(),
            latency: Duration::ZERO,
            random: Rng::with_seed(0),
        }
    }
}

impl Links {
    fn has(&self, from: IpAddr, to: IpAddr, fault: LinkFault) -> bool {
        self.faults.contains(&(from, to, fault))
    }

    fn carries(&self, from: IpAddr, to: IpAddr) -> bool {
        !self.has(from, to, LinkFault::Cut) && !self.powered_off.contains(&to)
    }

    /// Returns the time at which a packet that is sent now arrives. Half of those on a healthy link take no time.
    fn draw_arrival(&mut self, from: IpAddr, to: IpAddr) -> Duration {
        let delays = self.faults.iter().filter_map(|&(sender, receiver, fault)| match fault {
            LinkFault::Delay(longest) if (sender, receiver) == (from, to) => Some(longest),
            _ => None,
        });
        let healthy = if self.random.bool() { self.latency } else { Duration::ZERO };
        self.now + delays.max().unwrap_or(healthy).mul_f64(self.random.f64())
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;

    use futures_util::FutureExt;
    use highwater_env::net::Socket;
    use highwater_metadata::Address;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::connection::BUFFER_BYTES;
    use super::*;

    #[tokio::test]
    async fn a_connection_pushes_back_and_closes_and_a_closed_port_refuses() {
        let net = Network::default().interface([192, 0, 2, 1].into());
        let mut listener = net.bind(&Address { host: String::new(), port: 1 }).unwrap();
        let address = listener.local_addr().unwrap();
        let mut near = net.connect(address).await.unwrap();
        let (mut far, _) = listener.accept().await.unwrap();
        assert!(near.write_all(&[7; BUFFER_BYTES + 1]).now_or_never().is_none());

        drop((near, listener));
        assert_eq!(far.read_to_end(&mut Vec::new()).await.unwrap(), BUFFER_BYTES);
        assert_eq!(far.write(b"late").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        assert_eq!(net.connect(address).await.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }

    const NEAR: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));
    const FAR: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 2));

    async fn connected(network: &Network) -> (Box<dyn Socket>, Box<dyn Socket>) {
        let mut listener = network.interface(FAR).bind(&Address { host: String::new(), port: 1 }).unwrap();
        let near = network.interface(NEAR).connect(listener.local_addr().unwrap()).await.unwrap();
        (near, listener.accept().await.unwrap().0)
    }

    #[tokio::test]
    async fn a_cut_holds_one_direction_until_it_ends() {
        let network = Network::default();
        let (mut near, mut far) = connected(&network).await;
        network.add_fault(NEAR, FAR, LinkFault::Cut);
        near.write_u8(1).await.unwrap();
        far.write_u8(2).await.unwrap();
        assert_eq!(near.read_u8().await.unwrap(), 2);
        assert!(far.read_u8().now_or_never().is_none());

        network.remove_fault(NEAR, FAR, LinkFault::Cut);
        network.advance_to(Duration::from_secs(1));
        assert_eq!(far.read_u8().await.unwrap(), 1);
    }

    #[tokio::test]
    async fn a_machine_without_power_is_silent_and_resets_its_connections_when_it_is_back() {
        let network = Network::default();
        let (mut near, far) = connected(&network).await;
        network.power_off(FAR);
        drop(far);
        near.write_u8(1).await.unwrap();
        network.advance_to(Duration::from_secs(1));
        assert!(near.read_u8().now_or_never().is_none());

        network.power_on(FAR);
        network.advance_to(Duration::from_secs(2));
        assert_eq!(near.read_u8().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
}
