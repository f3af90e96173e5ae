//! The host names under which a node serves topic and group names without a login. This guards against DNS rebinding.
//!
//! A web site can point its own name at a node's address, and its scripts may then read the node's responses. Such a
//! request has the site's name as its Host. That is always a public name, and never one of this cluster's.

use std::fs;
use std::net::Ipv4Addr;

use axum::http::uri::Authority;
use axum::http::{HeaderMap, header};
use highwater_metadata::MetadataImage;
use highwater_metadata::settings::{Settings, keys};

/// Nobody can register a name under these.
const PRIVATE_DOMAINS: [&str; 8] =
    [".localhost", ".localdomain", ".local", ".internal", ".lan", ".home.arpa", ".svc", ".default"];

pub(super) struct AllowedHosts {
    /// The names are in lower case. One that starts with a dot stands for a domain.
    names: Vec<String>,
}

impl AllowedHosts {
    pub fn new(settings: &Settings) -> Self {
        let lists = [
            keys::LISTENERS,
            keys::ADVERTISED_LISTENERS,
            keys::CONTROLLER_QUORUM_VOTERS,
            keys::CONTROLLER_QUORUM_BOOTSTRAP_SERVERS,
        ];
        let addresses = lists.into_iter().flat_map(|key| settings.get(key)).chain(settings.get(keys::HTTP_LISTENER));
        let configured =
            addresses.filter_map(|address| Some(address.rsplit(['/', '@']).next()?.rsplit_once(':')?.0.into()));
        let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
        #[expect(clippy::disallowed_methods, reason = "the machine's names are part of the configuration")]
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let names = configured
            .chain(full_names(&machine, &read("/etc/hosts"), &read("/etc/resolv.conf")))
            .chain(settings.get(keys::HTTP_ALLOWED_HOSTS))
            .chain(PRIVATE_DOMAINS.map(str::to_owned));
        Self { names: names.map(|name| name.to_ascii_lowercase()).collect() }
    }

    /// Returns whether the request's Host is allowed. Any port passes, because a tunnel or a container may change it.
    pub fn admit(&self, headers: &HeaderMap, image: &MetadataImage) -> bool {
        // Every browser sends a Host header.
        let Some(host) = headers.get(header::HOST) else { return true };
        let Ok(authority) = Authority::try_from(host.as_bytes()) else { return false };
        let host = authority.host().to_ascii_lowercase();
        let name = host.strip_suffix('.').unwrap_or(&host);
        let advertised = image.brokers.values().flat_map(|broker| broker.profile.listeners.values());
        cannot_be_public(name)
            || self.names.iter().any(|known| covers(known, name))
            || advertised.into_iter().any(|address| covers(&address.host.to_ascii_lowercase(), name))
    }
}

/// Returns whether the request is a metrics scraper's. Those may reach a node under any name that their discovery gives
/// them. A script can imitate their headers, but a browser always adds an Accept-Language to them.
pub(super) fn is_scraper(headers: &HeaderMap) -> bool {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let accept = text(header::ACCEPT);
    let agent = text(header::USER_AGENT);
    let asks_for_metrics = ["openmetrics", "version=0.0.4", "io.prometheus"].iter().any(|kind| accept.contains(kind))
        || agent.starts_with("Prometheus/")
        || headers.contains_key("x-prometheus-scrape-timeout-seconds");
    asks_for_metrics && !headers.contains_key(header::ACCEPT_LANGUAGE) && !agent.starts_with("Mozilla/")
}

/// Returns whether the name cannot be a public DNS name: an IP address, a name without a domain, or one such as
/// compose's `node1.shop_default`, which has no top-level domain.
fn cannot_be_public(name: &str) -> bool {
    let Some((_, top)) = name.rsplit_once('.') else { return true };
    name.starts_with('[')
        || name.parse::<Ipv4Addr>().is_ok()
        || (!top.starts_with("xn--") && top.contains(|letter: char| letter.is_ascii_digit() || "-_".contains(letter)))
}

fn covers(known: &str, name: &str) -> bool {
    let known = known.strip_suffix('.').unwrap_or(known);
    // In Kubernetes, POD.SERVICE.NAMESPACE.svc.DOMAIN is also POD.SERVICE.NAMESPACE and SERVICE.NAMESPACE.
    let short = known.split_once(".svc.").map(|(short, _)| short).or(known.strip_suffix(".svc"));
    known == name
        || (known.starts_with('.') && name.ends_with(known))
        || short.is_some_and(|short| short == name || short.split_once('.').is_some_and(|(_, service)| service == name))
}

/// Returns the machine's name, its aliases in the hosts file, and the name in each of the resolver's search domains.
fn full_names(machine: &str, hosts_file: &str, resolver_file: &str) -> Vec<String> {
    let words = |line: &str| -> Vec<String> {
        line.split('#').next().unwrap_or_default().split_whitespace().map(str::to_owned).collect()
    };
    let aliases = hosts_file.lines().map(words).filter(|names| names.iter().any(|name| name == machine)).flatten();
    let searches = resolver_file.lines().filter(|line| line.starts_with("search") || line.starts_with("domain"));
    let searched =
        searches.flat_map(|line| words(line).into_iter().skip(1)).map(|domain| format!("{machine}.{domain}"));
    aliases.chain(searched).chain([machine.to_owned()]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_machine_is_known_by_its_full_names() {
        let hosts = "127.0.0.1 localhost\n10.0.0.5 db1.example.com db1 # old.example.com\n0.0.0.0 ads.example.net\n";
        let names = full_names("db1", hosts, "nameserver 10.0.0.2\nsearch eu.example.com\n");
        assert_eq!(names, ["10.0.0.5", "db1.example.com", "db1", "db1.eu.example.com", "db1"]);
    }

    #[test]
    fn a_kubernetes_name_covers_its_short_forms_only() {
        let known = "hw-0.hw.shop.svc.cluster.local";
        assert!([known, "hw-0.hw.shop", "hw.shop"].iter().all(|name| covers(known, name)));
        assert!(!["evil.shop", "evil.hw.shop", "hw-0.hw.shop.evil.com"].iter().any(|name| covers(known, name)));
    }
}
