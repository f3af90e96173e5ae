//! Resolves a node's listeners and advertised listeners.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};

use highwater_metadata::settings::{Key, Settings, keys};
use highwater_metadata::{Address, ConfigMap};
use highwater_security::Protocol;

use super::{Note, Problem, Roles};

const PLAINTEXT: &str = "PLAINTEXT";
pub(super) const DEFAULT_PORT: u16 = 9092;

/// A node's listeners. Names are in upper case. An empty bind host means every interface, and port 0 means any free
/// port.
#[derive(Debug)]
pub(crate) struct Listeners {
    /// Empty unless the node is a broker.
    pub broker: Vec<BrokerListener>,
    pub inter_broker: String,
    /// The name of the controllers' listener, which a broker dials though it has none itself.
    pub quorum: String,
    /// `None` unless the node is a controller.
    pub controller: Option<Address>,
    /// Where other machines reach the controller, unless its port is chosen at the start.
    pub advertised_controller: Option<Address>,
    /// Whether the controller listener was not configured, so that only this node's own broker uses it.
    pub controller_is_private: bool,
    pub protocols: Protocols,
}

#[derive(Debug)]
pub(crate) struct BrokerListener {
    pub name: String,
    pub bind: Address,
    pub advertised: Address,
}

type Named = Vec<(String, Address)>;

impl Listeners {
    /// Resolves the listeners. `voter` is this node's address in the quorum, if that is given.
    pub(super) fn of(
        settings: &Settings,
        roles: Roles,
        voter: Option<&Address>,
        in_image: bool,
        notes: &mut Vec<Note>,
    ) -> Result<Self, Problem> {
        let controller_names: Vec<_> =
            settings.get(keys::CONTROLLER_LISTENER_NAMES).iter().map(|name| name.to_uppercase()).collect();
        let mut advertised = parse_listeners(settings, keys::ADVERTISED_LISTENERS)?;
        let mut bound = parse_listeners(settings, keys::LISTENERS)?;
        let is_explicit = !bound.is_empty();
        if !is_explicit {
            if advertised.is_empty() && roles.broker {
                // A container is reached through a published port, which does not arrive at its loopback address.
                advertised.push((PLAINTEXT.to_owned(), address("localhost", DEFAULT_PORT)));
                bound.push((PLAINTEXT.to_owned(), address(if in_image { "" } else { "localhost" }, DEFAULT_PORT)));
            } else {
                bound = advertised.iter().map(|(name, told)| (name.clone(), address("", told.port))).collect();
            }
        }
        let for_voters = Named::from_iter(advertised.extract_if(.., |(name, _)| controller_names.contains(name)));
        let (mut for_controller, mut for_broker): (Named, Named) =
            bound.into_iter().partition(|(name, _)| controller_names.contains(name));
        for_controller.sort_by_key(|(name, _)| controller_names.iter().position(|other| other == name));

        let controller_name = controller_names.first().cloned().unwrap_or_else(|| "CONTROLLER".to_owned());
        let controller_is_private = roles.controller && for_controller.is_empty() && voter.is_none();
        let controller = match voter {
            _ if !roles.controller => None,
            _ if !for_controller.is_empty() => Some(for_controller.remove(0)),
            Some(voter) if !is_explicit => {
                let host = if voter.is_loopback() { &voter.host } else { "" };
                Some((controller_name.clone(), address(host, voter.port)))
            }
            // Only this node's own broker needs to find it.
            None if roles.broker => Some((controller_name.clone(), address("127.0.0.1", 0))),
            _ => return Err(Problem::NoControllerListener(controller_name)),
        };
        let mut unused = for_controller;
        if !roles.broker {
            unused.append(&mut for_broker);
            advertised.clear();
        } else if for_broker.is_empty() {
            return Err(Problem::NoBrokerListener);
        }
        for (name, _) in unused.iter().filter(|_| is_explicit) {
            notes.push(Note::Warning(format!("the listener {name} is not opened: this node has no use for it")));
        }

        let (quorum, controller) = controller.map_or((controller_name, None), |(name, address)| (name, Some(address)));
        let advertised_controller = controller.as_ref().filter(|bind| bind.port != 0).map(|bind| {
            let told = for_voters.iter().find(|(name, _)| *name == quorum).map_or(bind, |(_, told)| told);
            if is_everywhere(&told.host) { address(&machine_name(), told.port) } else { told.clone() }
        });
        let protocols = Protocols::read(settings)?;
        let named_quorum = settings.is_set(keys::CONTROLLER_LISTENER_NAMES).then_some(&quorum);
        for name in named_quorum.into_iter().chain(for_broker.iter().map(|(name, _)| name)) {
            if !protocols.0.is_empty() && !protocols.0.contains_key(name) {
                return Err(Problem::Unmapped(name.clone()));
            }
        }
        let inter_broker = if roles.broker { inter_broker(settings, &for_broker)? } else { String::new() };
        Ok(Self {
            broker: advertise(for_broker, &advertised)?,
            inter_broker,
            quorum,
            controller,
            advertised_controller,
            controller_is_private,
            protocols,
        })
    }

    pub(super) fn check_ports(&self, http: Option<&Address>) -> Result<(), Problem> {
        let all: Vec<_> = self.bound().map(|(_, address)| address).chain(http).collect();
        let clash = |a: &Address, b: &Address| {
            a.port != 0 && a.port == b.port && (a.host == b.host || is_everywhere(&a.host) || is_everywhere(&b.host))
        };
        match all.iter().enumerate().find(|(index, a)| all[..*index].iter().any(|b| clash(a, b))) {
            Some((_, found)) if http.is_some_and(|http| std::ptr::eq(http, *found)) => Err(Problem::Malformed {
                setting: keys::HTTP_LISTENER.name(),
                entry: found.to_string(),
                form: "a port that no other listener has",
            }),
            Some((_, found)) => {
                Err(Problem::Repeated { setting: keys::LISTENERS.name(), what: format!("the port {}", found.port) })
            }
            None => Ok(()),
        }
    }

    /// Returns the settings that would configure these listeners explicitly.
    pub(super) fn as_settings(&self, with_controller: bool) -> ConfigMap {
        let spell = |(name, address): (&String, &Address)| format!("{name}://{address}");
        let advertised = self.broker.iter().map(|listener| spell((&listener.name, &listener.advertised)));
        let bound = self.bound().take(self.broker.len() + usize::from(with_controller));
        let values = [
            (keys::LISTENERS.name(), bound.map(spell).collect::<Vec<_>>().join(",")),
            (keys::ADVERTISED_LISTENERS.name(), advertised.collect::<Vec<_>>().join(",")),
            (keys::INTER_BROKER_LISTENER_NAME.name(), self.inter_broker.clone()),
        ];
        values.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }

    fn bound(&self) -> impl Iterator<Item = (&String, &Address)> {
        let broker = self.broker.iter().map(|listener| (&listener.name, &listener.bind));
        broker.chain(self.controller.iter().map(|address| (&self.quorum, address)))
    }
}

/// Parses `http.listener`, and also returns whether it asks for TLS.
pub(super) fn http_address(text: &str) -> Result<(Address, bool), Problem> {
    let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
    let is_tls = scheme.eq_ignore_ascii_case("https");
    let address = parse_address(rest.trim_end_matches('/')).filter(|_| is_tls || scheme.eq_ignore_ascii_case("http"));
    address.map(|address| (address, is_tls)).ok_or_else(|| Problem::Malformed {
        setting: keys::HTTP_LISTENER.name(),
        entry: text.to_owned(),
        form: "host:port, such as localhost:8080, or :8080 for every interface",
    })
}

/// Parses `host:port`, where the host may be empty, and an IPv6 address is in brackets.
pub(super) fn parse_address(text: &str) -> Option<Address> {
    let (host, port) = text.rsplit_once(':')?;
    let host = match host.trim().strip_prefix('[') {
        Some(rest) => rest.strip_suffix(']').filter(|inner| inner.parse::<Ipv6Addr>().is_ok())?,
        None => {
            Some(host.trim()).filter(|host| host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)))?
        }
    };
    Some(address(host, port.trim().parse().ok()?))
}

pub(super) fn is_everywhere(host: &str) -> bool {
    host.is_empty() || host.parse::<IpAddr>().is_ok_and(|address| address.is_unspecified())
}

pub(super) fn machine_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The listeners' security protocols, if a map gives them.
#[derive(Debug)]
pub(crate) struct Protocols(BTreeMap<String, Protocol>);

impl Protocols {
    pub(super) fn of(&self, name: &str) -> Protocol {
        self.0.get(name).copied().or(Protocol::named(name)).unwrap_or_default()
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    fn read(settings: &Settings) -> Result<Self, Problem> {
        let setting = keys::LISTENER_SECURITY_PROTOCOL_MAP.name();
        let mut map = BTreeMap::new();
        for entry in settings.get(keys::LISTENER_SECURITY_PROTOCOL_MAP) {
            let upper = entry.to_uppercase();
            let pair =
                upper.split_once(':').and_then(|(name, rest)| Some((name.trim(), Protocol::named(rest.trim())?)));
            let Some((name, protocol)) = pair else {
                return Err(Problem::Malformed { setting, entry, form: "NAME:PROTOCOL, such as INTERNAL:PLAINTEXT" });
            };
            if map.insert(name.to_owned(), protocol).is_some_and(|earlier| earlier != protocol) {
                return Err(Problem::Repeated { setting, what: format!("the name {name:?}") });
            }
        }
        Ok(Self(map))
    }
}

fn parse_listeners(settings: &Settings, key: Key<Vec<String>>) -> Result<Named, Problem> {
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    let mut listeners = Named::new();
    for entry in settings.get(key) {
        let parts = entry.split_once("://").filter(|(name, _)| is_name(name));
        let Some((name, address)) = parts.and_then(|(name, rest)| Some((name.to_uppercase(), parse_address(rest)?)))
        else {
            let form = "NAME://host:port with commas between entries, such as PLAINTEXT://localhost:9092";
            return Err(Problem::Malformed { setting: key.name(), entry, form });
        };
        if listeners.iter().any(|(other, _)| *other == name) {
            return Err(Problem::Repeated { setting: key.name(), what: format!("the name {name}") });
        }
        listeners.push((name, address));
    }
    Ok(listeners)
}

fn advertise(bound: Named, advertised: &Named) -> Result<Vec<BrokerListener>, Problem> {
    for (name, Address { host, .. }) in advertised {
        if !bound.iter().any(|(other, _)| other == name) {
            return Err(Problem::NotListening(name.clone()));
        }
        if !host.is_empty() && is_everywhere(host) {
            return Err(Problem::AdvertisesEverywhere { name: name.clone(), host: host.clone() });
        }
    }
    let listeners = bound.into_iter().map(|(name, bind)| {
        let told = advertised.iter().find(|(other, _)| *other == name).map_or(&bind, |(_, told)| told);
        let advertised = if is_everywhere(&told.host) { address(&machine_name(), told.port) } else { told.clone() };
        BrokerListener { name, bind, advertised }
    });
    Ok(listeners.collect())
}

fn inter_broker(settings: &Settings, bound: &Named) -> Result<String, Problem> {
    let by_name = keys::INTER_BROKER_LISTENER_NAME;
    let by_protocol = keys::SECURITY_INTER_BROKER_PROTOCOL;
    let name = settings.get(by_name).unwrap_or_else(|| settings.get(by_protocol)).to_uppercase();
    let names: Vec<_> = bound.iter().map(|(name, _)| name.as_str()).collect();
    match names[..] {
        _ if names.contains(&name.as_str()) => Ok(name),
        [only] if !settings.is_set(by_name) && name == PLAINTEXT => Ok(only.to_owned()),
        _ => Err(Problem::NoInterBrokerListener { name: name.escape_debug().to_string(), choices: names.join(", ") }),
    }
}

fn address(host: &str, port: u16) -> Address {
    Address { host: host.to_owned(), port }
}
