//! Classifies the keys that are not in the settings table: those that must stop the node, harmless ones, and typos.

use std::collections::BTreeMap;

use highwater_metadata::ConfigMap;
use highwater_metadata::settings::{Setting, keys};

use super::prefixed::{self, Prefixed};
use super::sources::Entry;
use super::{ConfigError, Note, Origin, Problem};

const NO_PROVIDERS: &str = "asks for placeholders to be filled in, which Highwater would take as they are; \
    give those settings in environment variables instead";
const NO_CLASSES: &str = "names a Java class, which Highwater cannot run; remove it to run without that protection";

/// Ignoring these keys would give a different or less secure cluster than the one that was configured.
const REFUSED: &[(&str, &str)] = &[
    ("*ssl.engine.factory.class", NO_CLASSES),
    ("*principal.builder.class", NO_CLASSES),
    ("*.callback.handler.class", NO_CLASSES),
    ("*sasl.login.class", NO_CLASSES),
    ("*.policy.class.name", NO_CLASSES),
    ("config.providers*", NO_PROVIDERS),
    ("security.providers", NO_CLASSES),
];

/// These classes only select the behaviour that applies anyway.
const DEFAULT_CLASSES: &[&str] = &[
    "org.apache.kafka.common.security.authenticator.DefaultKafkaPrincipalBuilder",
    "org.apache.kafka.common.security.plain.internals.PlainServerCallbackHandler",
];

/// The patterns of ignored keys, separated by spaces.
const IGNORED: &[&str] = &[
    // Java, and the scripts of the images.
    "*opts jmx.* *log4j* gc.log.* debug version home dist enable.kraft kraft.* confluent.* rest.* volume.dir *.folder",
    "inter.broker.user inter.broker.password controller.user",
    "initial.controllers controller.password create.topics.separator tls.* certificate.password",
    "metric.reporters metrics.* kafka.metrics.* auto.include.jmx.*",
    // What Kubernetes sets for a service of that name, and what our own command line reads.
    "host.name port port.* service.* bootstrap.server command.config client.*",
    // Threads, buffers and caches.
    "*.threads *.threads.* num.replica.fetchers socket.*.buffer.bytes socket.listen.backlog.size queued.max.requests",
    "log.cleaner.io.buffer.* offsets.load.buffer.size *.purgatory.purge.interval.requests",
    // Kafka's own ways to replicate, to keep its metadata and to name its versions.
    "replica.fetch.* replica.socket.* replica.high.watermark.* replication.quota.* metadata.*",
    "controller.quorum.* controller.socket.* controlled.shutdown.* initial.broker.registration.timeout.ms zookeeper.*",
    "inter.broker.protocol.version broker.id.generation.enable reserved.broker.max.id request.timeout.ms unstable.*",
    "leader.imbalance.per.broker.percentage log.flush.*.checkpoint.interval.ms early.start.*",
    "offsets.commit.required.acks offsets.topic.compression.codec producer.id.expiration.check.interval.ms",
    "socket.connection.setup.* transaction.* transactional.* add.partitions.to.txn.*",
    // Features that clients are refused when they ask for them.
    "share.* group.share.* group.consumer.* group.coordinator.* remote.* quota.*",
    // The rest of these serve Java's providers and the mechanisms that stop the node.
    "ssl.* sasl.* listener.name.* security.protocol delegation.token.*",
];

/// Returns the valid settings among `given`, for the node and for single listeners. The rest become notes, or stop the
/// node.
pub(super) fn classify(
    given: &BTreeMap<String, Entry>,
    notes: &mut Vec<Note>,
) -> Result<(ConfigMap, Prefixed), ConfigError> {
    let mut known = ConfigMap::new();
    let mut for_listeners = Prefixed::default();
    let mut ignored = Vec::new();
    for (name, Entry { value, origin }) in given {
        if let Some(advice) = refusal(name, value) {
            return Err(Problem::Unsupported { name: name.escape_debug().to_string(), advice }.at(origin));
        }
        let normalize = |row: &Setting| row.normalize(row.name, value).map_err(|error| Problem::from(error).at(origin));
        if let Some((_, row)) = prefixed::split(name) {
            for_listeners.0.insert(name.clone(), normalize(row)?);
            continue;
        }
        let as_given = || match origin {
            Origin::Variable(_) => origin.to_string(),
            _ => name.escape_debug().to_string(),
        };
        match Setting::of_node(name) {
            // The table has the counts of threads only so that clients can set them.
            Ok(row) if !row.has_effect() && matches_ignored(name) => ignored.push(as_given()),
            Ok(row) => _ = known.insert(name.clone(), normalize(row)?),
            Err(_) if is_ignored(name) => ignored.push(as_given()),
            Err(unknown) => notes.push(Note::Warning(format!("{origin}: {unknown}"))),
        }
    }
    if !ignored.is_empty() {
        notes.push(Note::Ignored(ignored));
    }
    Ok((known, for_listeners))
}

fn refusal(name: &str, value: &str) -> Option<&'static str> {
    let (_, advice) = REFUSED.iter().find(|(pattern, _)| matches(pattern, name))?;
    (!DEFAULT_CLASSES.contains(&value)).then_some(advice)
}

fn is_ignored(name: &str) -> bool {
    // A typo in a real setting must not be hidden by a pattern.
    let is_typo = || {
        let close = |known: &str, name: &str| {
            known.len().abs_diff(name.len()) <= 2 && strsim::damerau_levenshtein(known, name) <= 2
        };
        let endings =
            || name.match_indices('.').map(|(at, _)| &name[at + 1..]).filter(|_| name.starts_with("listener."));
        keys::ALL.iter().any(|row| close(row.name, name) || row.for_listener && endings().any(|it| close(row.name, it)))
    };
    matches_ignored(name) && !is_typo()
}

fn matches_ignored(name: &str) -> bool {
    IGNORED.iter().flat_map(|line| line.split(' ')).any(|pattern| matches(pattern, name))
}

/// Matches a name against a pattern, in which `*` stands for any text.
fn matches(pattern: &str, name: &str) -> bool {
    match pattern.split_once('*') {
        None => pattern == name,
        Some((start, rest)) => name.strip_prefix(start).is_some_and(|tail| {
            (0..=tail.len()).filter_map(|skipped| tail.get(skipped..)).any(|tail| matches(rest, tail))
        }),
    }
}
