//! Reads and prints the values that are in effect, with their sources.

use futures_util::future::join_all;
use highwater_client::Admin;
use highwater_client::admin::{Resource, Setting, SettingSource, SettingSynonym};
use serde_json::json;

use crate::failure::Failure;
use crate::output::{cell, remark, show, table};

pub struct Value {
    pub setting: Setting,
    /// Among the cluster's settings, the live brokers on which this value is in effect.
    pub brokers: Option<Vec<i32>>,
}

/// Returns the values in order of name.
pub async fn read(admin: &Admin, resource: &Resource) -> Result<Vec<Value>, Failure> {
    match resource {
        Resource::Cluster => return read_cluster(admin).await,
        Resource::Broker(id) | Resource::BrokerLogger(id) => check_is_live(admin, *id).await?,
        _ => {}
    }
    Ok(admin.settings(resource).await?.into_iter().map(|setting| Value { setting, brokers: None }).collect())
}

/// The client would otherwise wait for the broker until its timeout.
pub async fn check_is_live(admin: &Admin, id: i32) -> Result<(), Failure> {
    if admin.describe_cluster().await?.brokers.iter().any(|broker| broker.id == id) {
        return Ok(());
    }
    Err(Failure::Refused(format!("broker {id} is not running, and only it can answer this")))
}

/// Asks every live broker, because each has a file of its own. Brokers that agree on a setting share a value.
async fn read_cluster(admin: &Admin) -> Result<Vec<Value>, Failure> {
    let defaults = admin.settings(&Resource::Cluster).await?;
    let mut ids: Vec<_> = admin.describe_cluster().await?.brokers.iter().map(|broker| broker.id).collect();
    ids.sort_unstable();
    let answers = join_all(ids.iter().map(|&id| async move { (id, admin.settings(&Resource::Broker(id)).await) }));
    let mut values: Vec<Value> = Vec::new();
    for (id, answer) in answers.await {
        let settings = answer.inspect_err(|error| remark(format_args!("Broker {id} is left out: {error}")));
        for setting in settings.into_iter().flatten() {
            match values.iter_mut().find(|value| value.setting == setting) {
                Some(value) => value.brokers.get_or_insert_default().push(id),
                None => values.push(Value { setting, brokers: Some(vec![id]) }),
            }
        }
    }
    // A cluster-wide value is listed even if every broker overrides it.
    for setting in defaults {
        if !values.iter().any(|value| value.setting.name == setting.name && value.setting.source == setting.source) {
            values.push(Value { setting, brokers: Some(Vec::new()) });
        }
    }
    values.sort_by(|left, right| left.setting.name.cmp(&right.setting.name));
    Ok(values)
}

pub fn print(json: bool, values: &[Value], with_overridden: bool) -> Result<(), Failure> {
    let row = |Value { setting, brokers }: &Value| {
        let source = match setting.synonyms.first().filter(|winner| winner.name != setting.name) {
            Some(winner) if setting.source != SettingSource::Default => {
                format!("{}:{}", source_name(setting.source), winner.name)
            }
            _ => source_name(setting.source).to_owned(),
        };
        let overridden = setting.synonyms.iter().skip(1).map(|SettingSynonym { name, value, source, .. }| {
            format!("{}:{name}={}", source_name(*source), value.as_deref().unwrap_or("(hidden)"))
        });
        let value = match setting.value.as_deref() {
            None if setting.secret && setting.source != SettingSource::Default => "(hidden)",
            None | Some("") => "-",
            Some(value) => value,
        };
        [setting.name.clone(), source, cell(brokers.iter().flatten()), value.to_owned(), cell(overridden)]
    };
    let rows = values.iter().map(row);
    let has_brokers = values.iter().any(|value| value.brokers.is_some());
    show(json, &Vec::from_iter(values.iter().map(to_json)), |_| match (has_brokers, with_overridden) {
        (true, true) => table(["NAME", "SOURCE", "BROKERS", "VALUE", "OVERRIDES"], rows),
        (true, false) => table(["NAME", "SOURCE", "BROKERS", "VALUE"], rows.map(|[a, b, c, d, _]| [a, b, c, d])),
        (false, true) => table(["NAME", "SOURCE", "VALUE", "OVERRIDES"], rows.map(|[a, b, _, d, e]| [a, b, d, e])),
        (false, false) => table(["NAME", "SOURCE", "VALUE"], rows.map(|[a, b, _, d, _]| [a, b, d])),
    })
}

fn to_json(Value { setting, brokers }: &Value) -> serde_json::Value {
    let synonyms = setting.synonyms.iter().map(|SettingSynonym { name, value, source, .. }| {
        json!({ "name": name, "value": value, "source": source_name(*source) })
    });
    let mut entry = json!({
        "name": setting.name,
        "value": setting.value,
        "source": source_name(setting.source),
        "read_only": setting.read_only,
        "secret": setting.secret,
        "synonyms": Vec::from_iter(synonyms),
    });
    if let Some(brokers) = brokers {
        entry["brokers"] = json!(brokers);
    }
    entry
}

fn source_name(source: SettingSource) -> &'static str {
    match source {
        SettingSource::Topic => "topic",
        SettingSource::Group => "group",
        SettingSource::Logger => "logger",
        SettingSource::Broker => "broker",
        SettingSource::Cluster => "cluster",
        SettingSource::File => "file",
        SettingSource::Default => "default",
        _ => "unknown",
    }
}
