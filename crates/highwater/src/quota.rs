//! `highwater quota`: the limits on what users and client ids may produce, fetch and ask for.

use std::process::ExitCode;

use clap::{Args, Subcommand};
use highwater_client::admin::{QuotaEntity, QuotaName, Quotas};
use highwater_lab::internal::parse_byte_rate;
use highwater_metadata::display::Text;
use highwater_metadata::quota::QuotaKind;
use serde_json::{Map, Value, json};

use crate::failure::Failure;
use crate::options::{Actions, short_name};
use crate::output::{show, table};

const EXAMPLES: &str = "Quotas, each of which holds on every broker apart:
  producer_byte_rate   bytes per second, such as 1048576, 10MB or 512KiB
  consumer_byte_rate   bytes per second
  request_percentage   the time spent on requests, in percent of one thread

Examples:
  highwater quota set --for-user alice producer_byte_rate=10MB consumer_byte_rate=20MB
  highwater quota set --default-client request_percentage=25
  highwater quota list
  highwater quota unset --for-user alice";

/// Limit what users and client ids may produce, fetch and ask for
#[derive(Subcommand)]
#[command(after_help = EXAMPLES)]
pub enum Action {
    /// List all quotas, or those that name this user or client id
    #[command(after_help = "Example:\n  highwater quota list --for-user alice --json")]
    List {
        #[command(flatten)]
        entity: Entity,
    },
    /// Set quotas for a user, a client id, or one with the other
    #[command(after_help = EXAMPLES)]
    Set {
        #[command(flatten)]
        entity: Entity,
        #[arg(required = true, value_name = "QUOTA=VALUE", value_parser = assignment)]
        values: Vec<(QuotaKind, f64)>,
    },
    /// Remove the named quotas of a user or a client id, or all of them
    #[command(visible_alias = "remove", alias = "delete")]
    #[command(after_help = "Example:\n  highwater quota unset --for-client importer producer_byte_rate")]
    Unset {
        #[command(flatten)]
        entity: Entity,
        #[arg(value_name = "QUOTA", value_parser = QuotaKind::from_name)]
        names: Vec<QuotaKind>,
    },
}

#[derive(Args)]
pub struct Entity {
    /// The user whom the quota is for. A client that has not logged in is ANONYMOUS
    #[arg(long, value_name = "NAME", value_parser = short_name)]
    for_user: Option<String>,
    /// Each user without a quota of its own
    #[arg(long, conflicts_with = "for_user")]
    default_user: bool,
    /// The client.id that the quota is for
    #[arg(long, aliases = ["client", "client-id"], value_name = "ID", value_parser = short_name)]
    for_client: Option<String>,
    /// Each client.id without a quota of its own
    #[arg(long, conflicts_with = "for_client")]
    default_client: bool,
}

impl Entity {
    fn given(self) -> QuotaEntity {
        let name = |name: Option<String>, is_default: bool| {
            name.map(QuotaName::Named).or(is_default.then_some(QuotaName::Default))
        };
        QuotaEntity {
            user: name(self.for_user, self.default_user),
            client_id: name(self.for_client, self.default_client),
        }
    }

    fn required(self) -> Result<QuotaEntity, Failure> {
        let missing = || {
            Failure::usage("say whose quota it is, with --for-user, --for-client, --default-user or --default-client")
        };
        Some(self.given()).filter(|entity| *entity != QuotaEntity::default()).ok_or_else(missing)
    }
}

pub async fn run(Actions { action, options }: Actions<Action>) -> Result<ExitCode, Failure> {
    let admin = options.admin()?;
    let (entity, changes): (_, Vec<_>) = match action {
        Action::List { entity } => {
            let wanted = entity.given();
            let mut all = admin.list_quotas().await?;
            all.retain(|Quotas { entity, .. }| {
                (wanted.user.is_none() || wanted.user == entity.user)
                    && (wanted.client_id.is_none() || wanted.client_id == entity.client_id)
            });
            let header = ["USER", "CLIENT-ID", "PRODUCER-BYTE-RATE", "CONSUMER-BYTE-RATE", "REQUEST-PERCENTAGE"];
            let entries = all.iter().map(|quotas| as_json(&quotas.entity, json!(quotas.values)));
            show(options.json, &Vec::from_iter(entries), |_| table(header, all.iter().map(row)))?;
            return Ok(ExitCode::SUCCESS);
        }
        Action::Set { entity, values } => {
            (entity.required()?, values.into_iter().map(|(kind, value)| (kind.name(), Some(value))).collect())
        }
        Action::Unset { entity, names } => {
            let names = if names.is_empty() { QuotaKind::ALL.to_vec() } else { names };
            (entity.required()?, names.into_iter().map(|kind| (kind.name(), None)).collect())
        }
    };
    admin.alter_quotas(&entity, &changes).await?;
    let values: Map<_, _> = changes.iter().map(|(name, value)| ((*name).to_owned(), json!(value))).collect();
    show(options.json, &as_json(&entity, values.into()), |_| {
        let changes = changes.iter().map(|(name, value)| match value {
            Some(value) => format!("{name}={value}"),
            None => format!("no {name}"),
        });
        format!("Now {} has {}.", Text(&entity.to_string()), Vec::from_iter(changes).join(", "))
    })?;
    Ok(ExitCode::SUCCESS)
}

/// Parses `producer_byte_rate=10MB`.
fn assignment(text: &str) -> Result<(QuotaKind, f64), String> {
    let (name, value) = text.split_once('=').ok_or("expected QUOTA=VALUE, such as producer_byte_rate=10MB")?;
    let kind = QuotaKind::from_name(name.trim())?;
    let value = match kind {
        QuotaKind::RequestPercentage => {
            let percent =
                value.trim().trim_end_matches('%').parse().ok().filter(|it: &f64| it.is_finite() && *it > 0.0);
            percent.ok_or("expected a percentage above 0, such as 25 or 0.5")?
        }
        QuotaKind::ProducerByteRate | QuotaKind::ConsumerByteRate => parse_byte_rate(value)? as f64,
    };
    Ok((kind, value))
}

/// As in Kafka's protocol, a default is null, and a part that the entity lacks is left out.
fn as_json(entity: &QuotaEntity, values: Value) -> Value {
    let parts = [("user", &entity.user), ("client_id", &entity.client_id)];
    let parts = parts.into_iter().filter_map(|(key, name)| Some((key.to_owned(), json!(name.as_ref()?.as_str()))));
    json!({ "entity": Map::from_iter(parts), "quotas": values })
}

fn row(Quotas { entity, values, .. }: &Quotas) -> [String; 5] {
    let name = |name: &Option<QuotaName>| name.as_ref().map_or("-", |it| it.as_str().unwrap_or("<default>")).to_owned();
    let [produce, fetch, time] =
        QuotaKind::ALL.map(|kind| values.get(kind.name()).map_or("-".to_owned(), f64::to_string));
    [name(&entity.user), name(&entity.client_id), produce, fetch, time]
}
