//! Parses `create.topics`, which files for the wurstmeister image give as `KAFKA_CREATE_TOPICS`.

use highwater_broker::InitialTopic;
use highwater_metadata::Topic;
use highwater_metadata::settings::{Setting, Settings, keys};

use super::Problem;

pub(super) fn parse(settings: &Settings) -> Result<Vec<InitialTopic>, Problem> {
    let text = settings.get(keys::CREATE_TOPICS).unwrap_or_default();
    let mut entries: Vec<String> = Vec::new();
    for word in text.split(|letter: char| letter.is_whitespace() || ",;".contains(letter)).filter(|it| !it.is_empty()) {
        match entries.last_mut() {
            // A comma also stands between the two parts of a policy.
            Some(last) if matches!(word, "compact" | "delete") && last.matches(':').count() == 3 => {
                *last = format!("{last},{word}");
            }
            _ => entries.push(word.to_owned()),
        }
    }
    let form =
        "name:partitions:replicas[:cleanup policy] with commas between entries, such as orders:3:1,users:1:1:compact";
    let malformed = |entry| Problem::Malformed { setting: keys::CREATE_TOPICS.name(), entry, form };
    entries.into_iter().map(|entry| parse_entry(&entry).ok_or_else(|| malformed(entry))).collect()
}

fn parse_entry(entry: &str) -> Option<InitialTopic> {
    let mut parts = entry.splitn(4, ':');
    let name = parts.next().filter(|name| Topic::check_name(name).is_ok())?.to_owned();
    let mut next = || parts.next().filter(|part| !part.is_empty());
    let partitions = next().map(str::parse).transpose().ok()?;
    let replication_factor = next().map(str::parse).transpose().ok()?;
    let policy = Setting::of_node(keys::LOG_CLEANUP_POLICY.name()).ok()?;
    let cleanup_policy = next().map(|text| policy.normalize(policy.name, text)).transpose().ok()?;
    let is_positive = partitions.is_none_or(|it| it > 0) && replication_factor.is_none_or(|it| it > 0);
    is_positive.then_some(InitialTopic { name, partitions, replication_factor, cleanup_policy })
}
