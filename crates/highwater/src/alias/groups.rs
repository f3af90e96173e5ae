//! `kafka-consumer-groups`.

use clap::{ArgGroup, Args};
use highwater_client::admin::GroupDescription;
use highwater_client::{Admin, ErrorCode};
use highwater_metadata::display::Text;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};

use super::command_line::translate;
use super::connection::Connection;
use crate::failure::Failure;
use crate::group::Reset;
use crate::output::{cell, print, remark, table};

/// List, describe, reset and delete consumer groups
#[derive(Args)]
#[command(group = ArgGroup::new("action").required(true), group = ArgGroup::new("groups"))]
#[command(group = ArgGroup::new("topics"), group = ArgGroup::new("destination"), group = ArgGroup::new("view"))]
pub struct Arguments {
    #[command(flatten)]
    connection: Connection,
    #[arg(long, group = "action")]
    list: bool,
    #[arg(long, group = "action", requires = "groups")]
    describe: bool,
    #[arg(long, group = "action", requires = "groups", conflicts_with_all = ["topics", "destination", "view", "dry_run"])]
    delete: bool,
    #[arg(long, group = "action", requires_all = ["groups", "topics", "destination"])]
    reset_offsets: bool,
    #[arg(long, group = "groups", value_name = "ID")]
    group: Vec<String>,
    #[arg(long, group = "groups")]
    all_groups: bool,
    #[arg(long, group = "view")]
    offsets: bool,
    #[arg(long, group = "view")]
    members: bool,
    /// Show each group's state. With --list, a value chooses the groups
    #[arg(long, group = "view", num_args = 0..=1, value_name = "STATES", value_delimiter = ',')]
    state: Option<Vec<String>>,
    /// What to reset, as in orders or orders:0,1
    #[arg(long, group = "topics")]
    topic: Vec<String>,
    #[arg(long, group = "topics")]
    all_topics: bool,
    #[arg(long, group = "destination")]
    to_earliest: bool,
    #[arg(long, group = "destination")]
    to_latest: bool,
    #[arg(long, group = "destination", value_name = "OFFSET")]
    to_offset: Option<i64>,
    #[arg(long, group = "destination", value_name = "N", allow_negative_numbers = true)]
    shift_by: Option<i64>,
    /// As in 2030-01-31T12:00:00.000, in UTC unless it says otherwise
    #[arg(long, group = "destination", value_name = "TIME", value_parser = date_time)]
    to_datetime: Option<Timestamp>,
    /// As in PT2H
    #[arg(long, group = "destination", value_name = "DURATION", value_parser = time_ago)]
    by_duration: Option<Timestamp>,
    #[arg(long, conflicts_with = "dry_run")]
    execute: bool,
    #[arg(long)]
    dry_run: bool,
}

impl Arguments {
    pub async fn run(self) -> Result<(), Failure> {
        let admin = &self.connection.admin().await?;
        if self.list {
            return self.list(admin).await;
        }
        let mut groups = self.group.clone();
        if self.all_groups {
            groups.extend(admin.list_groups().await?.into_iter().map(|group| group.id));
        }
        for group in &groups {
            let outcome = if self.describe {
                self.describe(admin, group).await
            } else if self.delete {
                delete(admin, group).await
            } else {
                self.reset(admin, group).await
            };
            let code = if let Err(Failure::Cluster(error)) = &outcome { error.code() } else { None };
            // Kafka's tool reports these and ends with 0, and scripts that tidy up rely on that.
            match code {
                Some(ErrorCode::GROUP_ID_NOT_FOUND) => report(&format!("Consumer group '{group}' does not exist.")),
                Some(ErrorCode::NON_EMPTY_GROUP) => {
                    report(&format!("Consumer group '{group}' can be changed only while it is inactive."))
                }
                _ => outcome,
            }?;
        }
        Ok(())
    }

    async fn list(&self, admin: &Admin) -> Result<(), Failure> {
        let groups = admin.list_groups().await?;
        let Some(states) = &self.state else {
            return groups.iter().try_for_each(|group| print(&Text(&group.id).to_string()));
        };
        let is_wanted =
            |state: &str| states.is_empty() || states.iter().any(|each| each.trim().eq_ignore_ascii_case(state));
        let rows = groups.into_iter().map(|group| [group.id, cell(group.state)]).filter(|[_, state]| is_wanted(state));
        print(&table(["GROUP", "STATE"], rows))
    }

    async fn describe(&self, admin: &Admin, id: &str) -> Result<(), Failure> {
        let group = admin.describe_group(id).await?;
        match group.state.as_str() {
            "Stable" => {}
            "Empty" => remark(format_args!("Consumer group '{id}' has no active members.")),
            _ => remark(format_args!("Warning: Consumer group '{id}' is rebalancing.")),
        }
        let text = if self.state.is_some() {
            state_table(admin, &group).await?
        } else if self.members {
            members_table(&group)
        } else {
            offsets_table(&group)
        };
        // Scripts count on the empty line when they skip the heading.
        print(&format!("\n{text}"))
    }

    async fn reset(&self, admin: &Admin, group: &str) -> Result<(), Failure> {
        let mut words = Vec::new();
        for target in &self.topic {
            match target.split_once(':') {
                Some((topic, list)) => words.extend(list.split(',').map(|index| format!("--topic={topic}/{index}"))),
                None => words.push(format!("--topic={target}")),
            }
        }
        words.extend(self.to_earliest.then(|| "--to-earliest".to_owned()));
        words.extend(self.to_latest.then(|| "--to-latest".to_owned()));
        words.extend(self.to_offset.map(|offset| format!("--to-offset={offset}")));
        words.extend(self.shift_by.map(|shift| format!("--shift-by={shift}")));
        words.extend(self.to_datetime.or(self.by_duration).map(|time| format!("--since={time}")));
        words.extend((!self.execute).then(|| "--dry-run".to_owned()));
        words.extend(["--".to_owned(), group.to_owned()]);
        let [_, offsets] = translate::<Reset>(words)?.apply(admin).await?;
        let rows = offsets.iter().map(|(each, offset)| {
            [group.to_owned(), each.topic().to_owned(), each.partition().to_string(), offset.to_string()]
        });
        print(&format!("\n{}", table(["GROUP", "TOPIC", "PARTITION", "NEW-OFFSET"], rows)))
    }
}

async fn delete(admin: &Admin, group: &str) -> Result<(), Failure> {
    admin.delete_group(group).await?;
    print(&format!("Deletion of requested consumer groups ('{}') was successful.", Text(group)))
}

fn report(problem: &str) -> Result<(), Failure> {
    print(&format!("\nError: {}", Text(problem)))
}

fn offsets_table(group: &GroupDescription) -> String {
    let rows = group.offsets.iter().map(|offset| {
        let owner = group.members.iter().find(|member| member.partitions.contains(&offset.partition));
        [
            group.id.clone(),
            offset.partition.topic().to_owned(),
            offset.partition.partition().to_string(),
            cell(offset.committed),
            cell(offset.end),
            cell(offset.lag()),
            cell(owner.map(|member| &member.id)),
            cell(owner.map(|member| &member.host)),
            cell(owner.map(|member| &member.client_id)),
        ]
    });
    let header =
        ["GROUP", "TOPIC", "PARTITION", "CURRENT-OFFSET", "LOG-END-OFFSET", "LAG", "CONSUMER-ID", "HOST", "CLIENT-ID"];
    table(header, rows)
}

fn members_table(group: &GroupDescription) -> String {
    let rows = group.members.iter().map(|each| {
        [
            group.id.clone(),
            each.id.clone(),
            each.host.clone(),
            each.client_id.clone(),
            each.partitions.len().to_string(),
        ]
    });
    table(["GROUP", "CONSUMER-ID", "HOST", "CLIENT-ID", "#PARTITIONS"], rows)
}

async fn state_table(admin: &Admin, group: &GroupDescription) -> Result<String, Failure> {
    let brokers = admin.describe_cluster().await?.brokers;
    let address = brokers.iter().find(|broker| broker.id == group.coordinator).map(|broker| &broker.address);
    let row = [
        group.id.clone(),
        format!("{} ({})", cell(address), group.coordinator),
        cell(&group.assignor),
        group.state.clone(),
        group.members.len().to_string(),
    ];
    Ok(table(["GROUP", "COORDINATOR (ID)", "ASSIGNMENT-STRATEGY", "STATE", "#MEMBERS"], [row]))
}

fn date_time(text: &str) -> Result<Timestamp, jiff::Error> {
    text.parse().or_else(|_| TimeZone::UTC.to_timestamp(text.parse::<DateTime>()?))
}

fn time_ago(text: &str) -> Result<Timestamp, jiff::Error> {
    Ok(Timestamp::now().to_zoned_datetime(TimeZone::UTC).checked_sub(text.parse::<Span>()?)?.timestamp())
}
