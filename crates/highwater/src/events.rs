//! `highwater events`: what has happened in the cluster, and why.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use highwater_client::inspect::{InspectError, Inspector};
use highwater_metadata::access::Acl;
use highwater_metadata::display::Count;
use highwater_metadata::query::{EventPage, EventsQuery};
use highwater_metadata::{Change, Event, Fault, NodeId, Reason, ReplicaSets, Subject};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::failure::Failure;
use crate::options::{Options, topic_name};
use crate::output::{json_line, remark};

const EXAMPLES: &str = "Times are in UTC. With --json, each event is an object on a line of its own.

The many partitions that one failure, drain or rebalance changes are summed up, unless --partitions, --topic or --json is given.

Examples:
  highwater events
  highwater events --follow --topic orders";
/// How often a cluster that has gone away is tried again.
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// List what has happened in the cluster, with the time, the reason and the evidence
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Go on printing events as they happen
    #[arg(short, long)]
    follow: bool,
    /// Only the events of this topic and its partitions
    #[arg(short, long, value_name = "TOPIC", value_parser = topic_name)]
    topic: Option<String>,
    /// List each partition's changes in place of the summaries
    #[arg(short, long)]
    partitions: bool,
    #[command(flatten)]
    options: Options,
}

pub async fn run(Arguments { follow, topic, partitions, options }: Arguments) -> Result<ExitCode, Failure> {
    let inspector = Inspector::new(&options.admin()?);
    let summarize = !(partitions || options.json || topic.is_some());
    let mut page = inspector.events(EventsQuery { topic: topic.clone(), summarize, ..EventsQuery::default() }).await?;
    if let Some(topic) = topic.as_ref().filter(|_| page.events.is_empty()) {
        remark(format_args!("There are no events of a topic called {topic}."));
    }
    let mut stream = inspector.follow(&page, topic).summarize(summarize);
    loop {
        match print(&page, options.json) {
            Ok(()) if follow => {}
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                return Err(Failure::Io("write the output", error));
            }
            _ => return Ok(ExitCode::SUCCESS),
        }
        let mut has_complained = false;
        page = loop {
            match stream.next().await {
                Ok(page) => break page,
                // Watching a cluster go down and come back is what this command is for.
                Err(InspectError::Client(error)) if error.is_retriable() => {
                    if !std::mem::replace(&mut has_complained, true) {
                        remark(format_args!("No broker answers; still trying. {error}"));
                    }
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
                Err(error) => return Err(error.into()),
            }
        };
    }
}

fn print(page: &EventPage, json: bool) -> io::Result<()> {
    if page.dropped > 0 {
        let dropped = Count(page.dropped.try_into().unwrap_or(i64::MAX), "older event");
        remark(format_args!("The history is bounded, and has let go of {dropped}."));
    }
    let mut out = io::BufWriter::new(io::stdout().lock());
    for event in &page.events {
        if json {
            writeln!(out, "{}", json_line(&to_json(event)))?;
        } else {
            writeln!(out, "{}  {event}", time(event))?;
        }
    }
    out.flush()
}

fn time(event: &Event) -> String {
    format!("{:.3}", jiff::Timestamp::from_millisecond(event.time.0).unwrap_or_default())
}

/// Returns the public form of an event. A field is never renamed or removed, and one that does not apply is left out.
fn to_json(event: &Event) -> Value {
    let common = json!({
        "sequence": event.sequence,
        "time": time(event),
        "time_ms": event.time.0,
        "kind": kind(&event.change),
        "reason": reason(&event.reason),
        "text": event.to_string(),
    });
    let subject = match &event.subject {
        Subject::Cluster => json!({}),
        Subject::Controller { id } => json!({ "controller": id }),
        Subject::Broker { id } => json!({ "broker": id }),
        Subject::Topic { topic } => json!({ "topic": topic }),
        Subject::Partition { topic, index } => json!({ "topic": topic, "partition": index }),
        Subject::Group { group } => json!({ "group": group }),
        Subject::Transaction { transactional_id } => json!({ "transactional_id": transactional_id }),
    };
    let change = match &event.change {
        Change::BrokerState { before, after } => json!({ "before": before.to_string(), "after": after.to_string() }),
        Change::Voters { before, after } => json!({ "before": before, "after": after }),
        Change::FeatureLevel { before, after } => json!({ "before": before, "after": after }),
        Change::Moves { goal, state, throttle, partitions, moved } => {
            json!({ "operation": kind(goal), "state": state, "throttle": throttle, "partitions": partitions, "moved": moved })
        }
        Change::MorePartitions { count, new_leaders, offline } => {
            json!({ "partitions": count, "new_leaders": new_leaders, "offline": offline })
        }
        Change::PartitionsAdded { before, after } => json!({ "before": before, "after": after }),
        Change::Setting { name, before, after } => json!({ "setting": name, "before": before, "after": after }),
        Change::Partition { before, after, election, .. } => {
            let election = election.as_ref().map_or(json!({}), |election| json!({ "election": kind(election) }));
            merge([json!({ "before": standing(before), "after": standing(after) }), election])
        }
        Change::Truncated { broker, from, to, committed, kept_at, .. } => json!({
            "broker": broker, "first_offset": from, "last_offset": *to + -1, "committed": committed, "kept_at": kept_at,
        }),
        Change::Repaired { broker, from, to, .. } => {
            json!({ "broker": broker, "first_offset": from, "last_offset": *to + -1 })
        }
        Change::Rebalanced { generation, members } => json!({ "generation": generation, "members": members }),
        Change::TransactionAborted { transactional_id, producer_id, producer_epoch } => {
            json!({ "transactional_id": transactional_id, "producer_id": producer_id, "producer_epoch": producer_epoch })
        }
        Change::RuleAdded { rule: it } | Change::RuleRemoved { rule: it } => json!({ "rule": rule(it) }),
        Change::Quota { entity, quota, before, after } => {
            let entity: serde_json::Map<_, _> = entity
                .parts()
                .map(|(entity_type, name)| (entity_type.replace('-', "_"), json!(name.as_str())))
                .collect();
            json!({ "entity": entity, "quota": quota, "before": before, "after": after })
        }
        Change::CredentialSet { user, mechanism } | Change::CredentialRemoved { user, mechanism } => {
            json!({ "user": user, "mechanism": mechanism })
        }
        _ => json!({}),
    };
    merge([common, subject, change])
}

fn reason(reason: &Reason) -> Value {
    let evidence = match reason {
        Reason::Lagging { records, millis, .. } => json!({ "records": records, "duration_ms": millis }),
        Reason::ControllerSilent { millis, .. }
        | Reason::Silent { millis, .. }
        | Reason::Disconnected { millis, .. }
        | Reason::NotFollowing { millis, .. }
        | Reason::Deaf { millis, .. }
        | Reason::MetadataStalled { millis, .. }
        | Reason::RuntimeStalled { millis, .. }
        | Reason::Faulty { fault: Fault::DiskStalled { millis, .. }, .. }
        | Reason::MemberSilent { millis, .. }
        | Reason::MemberDidNotRevoke { millis, .. }
        | Reason::MemberDidNotRejoin { millis, .. }
        | Reason::MemberDidNotPoll { millis, .. }
        | Reason::MemberDidNotReturn { millis, .. }
        | Reason::TransactionTimedOut { millis }
        | Reason::MemberDidNotSync { millis, .. } => json!({ "duration_ms": millis }),
        Reason::LeaderCutOff { silent, connected, millis, .. } => {
            json!({ "silent": silent, "connected": connected, "duration_ms": millis })
        }
        Reason::ControllerUnreachable { brokers, millis, .. } => json!({ "brokers": brokers, "duration_ms": millis }),
        Reason::Requested { principal, host } => json!({ "principal": principal, "host": host }),
        _ => json!({}),
    };
    let broker = reason.broker().map_or(json!({}), |NodeId(id)| json!({ "broker": id }));
    merge([json!({ "kind": kind(reason), "text": reason.to_string() }), broker, evidence])
}

/// Formats an ACL as `highwater acl list` prints it.
fn rule(rule: &Acl) -> Value {
    let word = |value: Value| value.as_str().map(|word| word.replace('_', "-"));
    json!({
        "principal": rule.principal, "permission": rule.permission, "operation": word(json!(rule.operation)),
        "resource": word(json!(rule.resource_type)), "name": rule.name, "pattern": rule.pattern,
        "host": rule.host,
    })
}

fn standing(standing: &ReplicaSets) -> Value {
    let ReplicaSets { leader, leader_epoch, replicas, isr, .. } = standing;
    json!({ "leader": leader, "leader_epoch": leader_epoch, "replicas": replicas, "isr": isr })
}

/// Returns the name under which the controller stores a variant, which therefore never changes.
fn kind(value: &impl Serialize) -> Value {
    json!(value)["kind"].take()
}

fn merge<const N: usize>(objects: [Value; N]) -> Value {
    let fields = objects.into_iter().flat_map(|object| if let Value::Object(map) = object { map } else { Map::new() });
    Value::Object(fields.collect())
}
