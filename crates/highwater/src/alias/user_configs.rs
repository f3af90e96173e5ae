//! `kafka-configs` for users and client ids: their quotas, and the passwords of SCRAM users.

use clap::{ArgGroup, Args, ValueEnum};
use highwater_client::admin::{QuotaEntity, QuotaName};
use highwater_client::{Admin, Mechanism};
use highwater_metadata::display::Text;
use highwater_metadata::quota::QuotaKind;

use super::configs::pairs;
use super::connection::Connection;
use crate::failure::Failure;
use crate::output::print;

/// The hidden tool that has these options.
const TOOL: &str = "kafka-user-configs";

/// Describe and alter the quotas of users and client ids, and the passwords of users
#[derive(Args)]
#[command(group = ArgGroup::new("action").required(true), group = ArgGroup::new("change").multiple(true))]
#[command(override_usage = "kafka-configs [OPTIONS] <--describe|--alter>")]
pub struct Arguments {
    #[command(flatten)]
    connection: Connection,
    #[arg(long, group = "action")]
    describe: bool,
    #[arg(long, group = "action", requires = "change")]
    alter: bool,
    /// Has no effect on users and clients
    #[arg(long)]
    all: bool,
    #[arg(long, value_name = "TYPE", conflicts_with_all = ["user", "user_defaults", "client", "client_defaults"])]
    entity_type: Vec<Kind>,
    /// The name for each type, in their order. --entity-default in its place means the default
    #[arg(long, value_name = "NAME", requires = "entity_type")]
    entity_name: Vec<String>,
    #[arg(long, value_name = "NAME", conflicts_with = "user_defaults")]
    user: Option<String>,
    #[arg(long)]
    user_defaults: bool,
    #[arg(long, value_name = "ID", conflicts_with = "client_defaults")]
    client: Option<String>,
    #[arg(long)]
    client_defaults: bool,
    /// As in producer_byte_rate=1024 or SCRAM-SHA-256=[iterations=8192,password=secret]
    #[arg(long, group = "change", value_name = "LIST")]
    add_config: Vec<String>,
    #[arg(long, group = "change", value_name = "NAMES", value_delimiter = ',')]
    delete_config: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    Users,
    Clients,
}

/// The entities that are meant. Where a type is given without a name, any name will do.
#[derive(Default)]
struct Selection {
    user: Option<Option<QuotaName>>,
    client_id: Option<Option<QuotaName>>,
}

/// Sends a call of `kafka-configs` that is about users or clients to this file. Only they can be named together, so the
/// order of their options matters.
pub fn redirect(mut words: Vec<String>) -> Vec<String> {
    let option = |word: &str| word.strip_prefix('-').map(|rest| rest.trim_start_matches('-').to_owned());
    let is_meant = |(place, word): (usize, &String)| {
        let Some(option) = option(word) else { return false };
        let (name, value) = option.split_once('=').unwrap_or((&option, words.get(place + 1).map_or("", |next| next)));
        matches!(
            (name, value),
            ("entity-type", "users" | "clients") | ("user" | "client" | "user-defaults" | "client-defaults", _)
        )
    };
    if words[0] == "kafka-configs" && words.iter().enumerate().any(is_meant) {
        words[0] = TOOL.to_owned();
        let defaults = words.iter_mut().filter(|word| option(word).as_deref() == Some("entity-default"));
        defaults.for_each(|word| *word = "--entity-name=".to_owned());
    }
    words
}

impl Arguments {
    pub async fn run(self) -> Result<(), Failure> {
        let selection = self.selection()?;
        let admin = &self.connection.admin().await?;
        if self.alter { self.alter(admin, selection).await } else { describe(admin, &selection).await }
    }

    fn selection(&self) -> Result<Selection, Failure> {
        let name = |name: &str| if name.is_empty() { QuotaName::Default } else { QuotaName::Named(name.to_owned()) };
        let short = |given: &Option<String>, is_default: bool| given.as_deref().or(is_default.then_some("")).map(name);
        let mut selection = Selection {
            user: short(&self.user, self.user_defaults).map(Some),
            client_id: short(&self.client, self.client_defaults).map(Some),
        };
        if self.entity_name.len() > self.entity_type.len() {
            return Err(Failure::usage("there are more entity names than entity types"));
        }
        for (place, kind) in self.entity_type.iter().enumerate() {
            let part = if *kind == Kind::Users { &mut selection.user } else { &mut selection.client_id };
            if part.replace(self.entity_name.get(place).map(|given| name(given))).is_some() {
                return Err(Failure::usage("an entity type is given twice"));
            }
        }
        Ok(selection)
    }

    async fn alter(&self, admin: &Admin, selection: Selection) -> Result<(), Failure> {
        if selection.user == Some(None) || selection.client_id == Some(None) {
            return Err(Failure::usage("--alter needs --entity-name or --entity-default for each entity type"));
        }
        let entity = QuotaEntity { user: selection.user.flatten(), client_id: selection.client_id.flatten() };
        let added = self.add_config.iter().map(|list| pairs(list)).collect::<Result<Vec<_>, _>>()?.concat();
        let deleted = self.delete_config.iter().map(|name| (name.trim(), None));
        let mut quotas = Vec::new();
        let mut credentials = Vec::new();
        for (name, value) in added.iter().map(|&(name, value)| (name, Some(value))).chain(deleted) {
            if let Some(mechanism) = name.parse().ok().filter(|mechanism| Mechanism::SCRAM.contains(mechanism)) {
                credentials.push((mechanism, value.map(credential).transpose()?));
            } else {
                let name = QuotaKind::from_name(name).map_err(Failure::Usage)?.name();
                let number = value.map(str::parse).transpose();
                quotas.push((name, number.map_err(|_| Failure::Usage(format!("{name} must be a number")))?));
            }
        }
        match &entity {
            _ if credentials.is_empty() => admin.alter_quotas(&entity, &quotas).await?,
            QuotaEntity { user: Some(QuotaName::Named(user)), client_id: None } if quotas.is_empty() => {
                for (mechanism, credential) in credentials {
                    match credential {
                        Some((password, iterations)) => {
                            admin.set_credential(user, mechanism, password, iterations).await?
                        }
                        None => admin.delete_credential(user, mechanism).await?,
                    }
                }
            }
            _ => return Err(Failure::usage("a password is altered for one named user, and apart from any quota")),
        }
        let is_user_first = entity.user.is_some() && self.entity_type.first() != Some(&Kind::Clients);
        let (noun, name) = if is_user_first { ("user", &entity.user) } else { ("client", &entity.client_id) };
        match name.as_ref().and_then(QuotaName::as_str) {
            Some(name) => print(&format!("Completed updating config for {noun} {}.", Text(name))),
            None => print(&format!("Completed updating default config for {noun}s in the cluster.")),
        }
    }
}

async fn describe(admin: &Admin, selection: &Selection) -> Result<(), Failure> {
    let fits = |wanted: &Option<Option<QuotaName>>, name: &Option<QuotaName>| match wanted {
        Some(None) => name.is_some(),
        _ => wanted.clone().flatten() == *name,
    };
    for quotas in admin.list_quotas().await? {
        let QuotaEntity { user, client_id } = &quotas.entity;
        if fits(&selection.user, user) && fits(&selection.client_id, client_id) {
            let parts = [("user-principal", user), ("client-id", client_id)].into_iter().filter_map(|(noun, name)| {
                let name = name.as_ref()?.as_str();
                Some(name.map_or_else(|| format!("the default {noun}"), |name| format!("{noun} '{}'", Text(name))))
            });
            let values = quotas.values.iter().map(|(name, value)| format!("{name}={value:?}"));
            let (parts, values) = (Vec::from_iter(parts).join(", "), Vec::from_iter(values).join(", "));
            print(&format!("Quota configs for {parts} are {values}"))?;
        }
    }
    if selection.client_id.is_some() {
        return Ok(());
    }
    let users = admin.list_users().await?;
    for user in users.iter().filter(|user| fits(&selection.user, &Some(QuotaName::Named(user.name.clone())))) {
        let held = user.mechanisms.iter().zip(&user.iterations);
        let held: Vec<_> = held.map(|(mechanism, iterations)| format!("{mechanism}=iterations={iterations}")).collect();
        print(&format!("SCRAM credential configs for user-principal '{}' are {}", Text(&user.name), held.join(", ")))?;
    }
    Ok(())
}

/// Parses `password=secret`, which `iterations=8192,` may precede.
fn credential(text: &str) -> Result<(&str, Option<u32>), Failure> {
    let malformed = || Failure::usage("a credential must be [password=TEXT] or [iterations=N,password=TEXT]");
    let (iterations, rest) = match text.strip_prefix("iterations=").and_then(|rest| rest.split_once(',')) {
        Some((count, rest)) => (Some(count.parse().map_err(|_| malformed())?), rest),
        None => (None, text),
    };
    Ok((rest.strip_prefix("password=").ok_or_else(malformed)?, iterations))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_may_hold_any_sign() {
        assert_eq!(credential("iterations=8192,password=a,b=c").unwrap(), ("a,b=c", Some(8192)));
        assert!(!credential("passwort=secret").unwrap_err().to_string().contains("secret"));
    }
}
