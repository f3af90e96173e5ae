//! `highwater group`: consumer groups and their offsets.

use std::collections::BTreeMap;
use std::process::ExitCode;

use clap::{Args, Subcommand};
use highwater_client::admin::{GroupDescription, GroupOffset};
use highwater_client::{Admin, ErrorCode, OffsetSpec, TopicPartition};
use highwater_metadata::display::{Count, Text};
use serde::Serialize;
use serde_json::json;

use crate::failure::Failure;
use crate::options::{Actions, Selector, moment, short_name};
use crate::output::{cell, remark, show, table};
use crate::reach::offsets;

const EXAMPLES: &str = "Examples:
  highwater group list
  highwater group describe billing
  highwater group reset billing --to-earliest";
const RESET_EXAMPLES: &str = "Examples:
  highwater group reset billing --since 2h --dry-run
  highwater group reset billing --topic orders/0 --shift-by -10";

/// List, describe, reset and delete consumer groups
#[derive(Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Action {
    /// List the groups, with their type and lag
    #[command(after_help = "Example:\n  highwater group list --json")]
    List,
    /// Show a group's members, offsets and lag
    #[command(after_help = "Example:\n  highwater group describe billing --json | jq .lag")]
    Describe {
        #[arg(value_parser = short_name)]
        group: String,
    },
    /// Move the offsets of a group that has no members
    #[command(after_help = RESET_EXAMPLES)]
    Reset(Reset),
    /// Delete a group that has no members, and its offsets
    #[command(after_help = "Example:\n  highwater group delete billing")]
    Delete {
        #[arg(value_parser = short_name)]
        group: String,
    },
}

#[derive(Args)]
pub struct Reset {
    #[arg(value_parser = short_name)]
    group: String,
    /// What to reset [default: every partition that has an offset]
    #[arg(long = "topic", value_name = "TOPIC[/PARTITION]")]
    targets: Vec<Selector>,
    #[command(flatten)]
    destination: Destination,
    /// Show the new offsets, and change nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Destination {
    /// To the first record that is kept
    #[arg(long)]
    to_earliest: bool,
    /// To the end
    #[arg(long)]
    to_latest: bool,
    /// To this offset, or the nearest in the log
    #[arg(long, value_name = "OFFSET")]
    to_offset: Option<i64>,
    /// To the first record since a time: 10m, 2h or 2030-01-31T12:00:00Z
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<i64>,
    /// Forwards by this many offsets, or backwards if negative
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    shift_by: Option<i64>,
}

#[derive(Serialize)]
struct Progress<'a> {
    topic: &'a str,
    partition: i32,
    committed: Option<i64>,
    end_offset: Option<i64>,
    lag: Option<i64>,
    member: Option<&'a str>,
}

pub async fn run(Actions { action, options }: Actions<Action>) -> Result<ExitCode, Failure> {
    let admin = options.admin()?;
    match action {
        Action::List => list(&admin, options.json).await,
        Action::Describe { group } => describe(&admin.describe_group(&group).await?, options.json),
        Action::Reset(reset) => reset.run(&admin, options.json).await,
        Action::Delete { group } => {
            admin.delete_group(&group).await?;
            show(options.json, &json!({ "group": group, "deleted": true }), |_| {
                format!("Deleted group {}.", Text(&group))
            })
        }
    }?;
    Ok(ExitCode::SUCCESS)
}

async fn list(admin: &Admin, json: bool) -> Result<(), Failure> {
    let groups = admin.list_groups().await?;
    let offsets = admin.list_group_offsets(&groups).await;
    let lags: Vec<_> = groups.iter().map(|group| total_lag(offsets[&group.id].as_deref().ok()?)).collect();
    let entries = groups.iter().zip(&lags).map(|(each, lag)| {
        json!({
            "group": each.id, "state": each.state, "coordinator": each.coordinator, "type": each.group_type, "lag": lag,
        })
    });
    let rows = groups.iter().zip(&lags).map(|(each, lag)| {
        [each.id.clone(), cell(&each.state), each.coordinator.to_string(), cell(&each.group_type), cell(lag)]
    });
    show(json, &Vec::from_iter(entries), |_| table(["GROUP", "STATE", "COORDINATOR", "TYPE", "LAG"], rows))
}

/// Returns `None` without offsets, or if a partition's lag is unknown, since a partial sum would look like progress.
fn total_lag(offsets: &[GroupOffset]) -> Option<i64> {
    let sum = offsets.iter().try_fold(0_i64, |sum, offset| Some(sum.saturating_add(offset.lag()?)));
    sum.filter(|_| !offsets.is_empty())
}

fn describe(group: &GroupDescription, json: bool) -> Result<(), Failure> {
    let owners: BTreeMap<_, _> = group
        .members
        .iter()
        .flat_map(|member| member.partitions.iter().map(|each| (each, member.id.as_str())))
        .collect();
    let offsets: Vec<_> = (group.offsets.iter())
        .map(|offset| Progress {
            topic: offset.partition.topic(),
            partition: offset.partition.partition(),
            committed: offset.committed,
            end_offset: offset.end,
            lag: offset.lag(),
            member: owners.get(&offset.partition).copied(),
        })
        .collect();
    let lag = offsets.iter().filter_map(|offset| offset.lag).fold(0, i64::saturating_add);
    let members = group.members.iter().map(|member| {
        let names = |partitions: &[TopicPartition]| Vec::from_iter(partitions.iter().map(ToString::to_string));
        json!({
            "id": member.id, "instance_id": member.instance_id, "client_id": member.client_id, "host": member.host,
            "partitions": names(&member.partitions), "epoch": member.epoch,
            "target": member.target.as_deref().map(names),
        })
    });
    let result = json!({
        "group": group.id, "state": group.state, "coordinator": group.coordinator, "assignor": group.assignor,
        "type": group.group_type, "epoch": group.epoch, "lag": lag, "members": Vec::from_iter(members), "offsets": offsets,
    });
    show(json, &result, |_| {
        let assignor = group.assignor.as_ref().map(|name| format!(", assignor {name}")).unwrap_or_default();
        let id = &group.id;
        let state = &group.state;
        let count = Count(group.members.len() as i64, "member");
        let epoch = group.epoch.map(|epoch| format!(", epoch {epoch}")).unwrap_or_default();
        let heading = format!(
            "Group {id}: {state}, {count}, lag {lag}, coordinator {}{assignor}, type {}{epoch}",
            group.coordinator, group.group_type
        );
        let rows = offsets.iter().map(|each| {
            let topic = each.topic.to_owned();
            let partition = each.partition.to_string();
            [topic, partition, cell(each.committed), cell(each.end_offset), cell(each.lag), cell(each.member)]
        });
        let mut text = format!(
            "{}\n\n{}",
            Text(&heading),
            table(["TOPIC", "PARTITION", "COMMITTED", "END", "LAG", "MEMBER"], rows)
        );
        if !group.members.is_empty() {
            text += &format!("\n\n{}", members_table(group));
        }
        text
    })
}

/// Formats the members. Only a group of the type `consumer` has epochs and targets.
fn members_table(group: &GroupDescription) -> String {
    let rows = group.members.iter().map(|each| {
        [
            each.id.clone(),
            each.client_id.clone(),
            each.host.clone(),
            each.partitions.len().to_string(),
            cell(&each.instance_id),
            cell(each.target.as_ref().map(Vec::len)),
            cell(each.epoch),
        ]
    });
    if group.epoch.is_some() {
        return table(["MEMBER", "CLIENT", "HOST", "PARTITIONS", "INSTANCE", "TARGET", "EPOCH"], rows);
    }
    let rows = rows.map(|[id, client, host, partitions, instance, ..]| [id, client, host, partitions, instance]);
    table(["MEMBER", "CLIENT", "HOST", "PARTITIONS", "INSTANCE"], rows)
}

impl Reset {
    /// Moves the offsets, unless this is a dry run. Returns those before, and those after.
    pub async fn apply(&self, admin: &Admin) -> Result<[BTreeMap<TopicPartition, i64>; 2], Failure> {
        let committed: BTreeMap<_, _> = match admin.describe_group(&self.group).await {
            Ok(group) => group.offsets.into_iter().filter_map(|each| Some((each.partition, each.committed?))).collect(),
            // Offsets can be set before a group first runs.
            Err(error) if error.code() == Some(ErrorCode::GROUP_ID_NOT_FOUND) && !self.targets.is_empty() => {
                BTreeMap::new()
            }
            Err(error) => return Err(error.into()),
        };
        let mut partitions = if self.targets.is_empty() { committed.keys().cloned().collect() } else { Vec::new() };
        for target in &self.targets {
            partitions.extend(target.resolve(admin).await?);
        }
        if partitions.is_empty() {
            return Err(Failure::Refused(format!("group {} has no offsets: name a topic with --topic", self.group)));
        }
        let targets = self.destination.find(admin, &partitions, &committed).await?;
        if self.dry_run {
            remark("This is a dry run: nothing was changed.");
        } else {
            admin.set_group_offsets(&self.group, &targets).await?;
        }
        Ok([committed, targets])
    }

    async fn run(&self, admin: &Admin, json: bool) -> Result<(), Failure> {
        let [committed, targets] = self.apply(admin).await?;
        let moves = || targets.iter().map(|(each, to)| (each.topic(), each.partition(), committed.get(each), to));
        let entries = moves().map(
            |(topic, partition, from, to)| json!({ "topic": topic, "partition": partition, "from": from, "to": to }),
        );
        let rows = moves()
            .map(|(topic, partition, from, to)| [topic.to_owned(), partition.to_string(), cell(from), to.to_string()]);
        show(json, &Vec::from_iter(entries), |_| table(["TOPIC", "PARTITION", "FROM", "TO"], rows))
    }
}

impl Destination {
    async fn find(
        &self,
        admin: &Admin,
        partitions: &[TopicPartition],
        committed: &BTreeMap<TopicPartition, i64>,
    ) -> Result<BTreeMap<TopicPartition, i64>, Failure> {
        if let Some(time) = self.since {
            return offsets(admin, partitions, OffsetSpec::Timestamp(time)).await;
        }
        let starts = offsets(admin, partitions, OffsetSpec::Earliest).await?;
        let mut targets = offsets(admin, partitions, OffsetSpec::Latest).await?;
        for (partition, target) in &mut targets {
            let wanted = match (self.to_offset, self.shift_by) {
                (Some(offset), _) => offset,
                (_, Some(shift)) => (committed.get(partition).map(|offset| offset.saturating_add(shift)))
                    .ok_or_else(|| Failure::Refused(format!("{partition} has no committed offset to shift")))?,
                _ if self.to_earliest => i64::MIN,
                _ => i64::MAX,
            };
            *target = wanted.min(*target).max(starts[partition]);
        }
        Ok(targets)
    }
}
