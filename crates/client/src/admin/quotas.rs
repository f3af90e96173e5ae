//! The quotas of users and client ids.

use std::collections::BTreeMap;
use std::fmt;

use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::{AlterClientQuotasRequest, DescribeClientQuotasRequest};

use super::{Admin, only};
use crate::error::{Error, check_explained};

const USER: &str = "user";
const CLIENT_ID: &str = "client-id";

/// A user or a client id in a [`QuotaEntity`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum QuotaName {
    /// Each name that has no quota of its own.
    Default,
    /// This name.
    Named(String),
}

/// Whom a quota is for: a user, a client id, or one with the other.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct QuotaEntity {
    /// The user, without `User:`. A client that has not logged in is `ANONYMOUS`.
    pub user: Option<QuotaName>,
    /// The `client.id`.
    pub client_id: Option<QuotaName>,
}

/// The quotas of one entity. Each holds on every broker apart.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Quotas {
    /// Whom they are for.
    pub entity: QuotaEntity,
    /// The values by name: `producer_byte_rate`, `consumer_byte_rate` and `request_percentage`.
    pub values: BTreeMap<String, f64>,
}

impl QuotaName {
    /// Returns the name, or `None` for the default.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Default => None,
            Self::Named(name) => Some(name),
        }
    }
}

impl QuotaEntity {
    /// All the clients of one user together.
    pub fn user(name: impl Into<String>) -> Self {
        Self { user: Some(QuotaName::Named(name.into())), client_id: None }
    }

    /// All the clients with one `client.id` together.
    pub fn client_id(id: impl Into<String>) -> Self {
        Self { user: None, client_id: Some(QuotaName::Named(id.into())) }
    }

    fn parts(&self) -> impl Iterator<Item = (&'static str, Option<&str>)> {
        let parts = [(USER, &self.user), (CLIENT_ID, &self.client_id)];
        parts.into_iter().filter_map(|(entity_type, name)| Some((entity_type, name.as_ref()?.as_str())))
    }
}

/// Shown as "user alice with each client id".
impl fmt::Display for QuotaEntity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.parts().map(|(entity_type, name)| {
            let entity_type = entity_type.replace('-', " ");
            name.map_or_else(|| format!("each {entity_type}"), |name| format!("{entity_type} {name}"))
        });
        formatter.write_str(&parts.collect::<Vec<_>>().join(" with "))
    }
}

impl Admin {
    /// Lists the quotas of users and client ids, in order of entity.
    pub async fn list_quotas(&self) -> Result<Vec<Quotas>, Error> {
        self.ask_controller("listing quotas", &DescribeClientQuotasRequest::default(), |response| {
            check_explained(response.error_code, &response.error_message, "the quotas")?;
            let entries = response.entries.into_iter().flatten().map(|entry| {
                let name = |entity_type: &str| {
                    let part = entry.entity.iter().find(|part| part.entity_type.as_str() == entity_type)?;
                    Some(part.entity_name.as_ref().map_or(QuotaName::Default, |it| QuotaName::Named(it.to_string())))
                };
                let entity = QuotaEntity { user: name(USER), client_id: name(CLIENT_ID) };
                Quotas { entity, values: entry.values.iter().map(|it| (it.key.to_string(), it.value)).collect() }
            });
            // Kafka also has quotas by IP address.
            let mut entries: Vec<_> = entries.filter(|quotas| quotas.entity != QuotaEntity::default()).collect();
            entries.sort_unstable_by(|left, right| left.entity.cmp(&right.entity));
            Ok(entries)
        })
        .await
    }

    /// Sets each named quota of an entity to its value, or removes it if that is `None`. All change, or none does.
    ///
    /// ```no_run
    /// # async fn example(admin: highwater_client::Admin) -> Result<(), highwater_client::Error> {
    /// use highwater_client::admin::QuotaEntity;
    ///
    /// admin.alter_quotas(&QuotaEntity::user("alice"), &[("producer_byte_rate", Some(1e6))]).await?;
    /// # Ok(()) }
    /// ```
    pub async fn alter_quotas(&self, entity: &QuotaEntity, values: &[(&str, Option<f64>)]) -> Result<(), Error> {
        let parts = entity.parts().map(|(entity_type, name)| {
            let name = name.map(|name| name.to_owned().into());
            EntityData::default().with_entity_type(entity_type.to_owned().into()).with_entity_name(name)
        });
        let operations = values.iter().map(|&(name, value)| {
            let operation = OpData::default().with_key(name.to_owned().into());
            operation.with_value(value.unwrap_or_default()).with_remove(value.is_none())
        });
        let entry = EntryData::default().with_entity(parts.collect()).with_ops(operations.collect());
        let request = AlterClientQuotasRequest::default().with_entries(vec![entry]);
        let subject = format!("the quotas of {entity}");
        self.ask_controller("altering quotas", &request, |response| {
            let result = only(response.entries, &subject)?;
            check_explained(result.error_code, &result.error_message, &subject)
        })
        .await
    }
}
