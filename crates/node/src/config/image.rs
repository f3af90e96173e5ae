//! Where a node in the container image keeps its data: at the place where a compose file that was written for another
//! image mounts its volume.

use std::fs;
use std::path::{Path, PathBuf};

use highwater_env::directory::{NODE_COPY_FILE, NODE_FILE, TOPIC_FILE};

use super::Problem;
use super::sources::{BITNAMI_PREFIX, Sources};

const DIRECTORY: &str = "/var/lib/kafka/data";
const BITNAMI_DIRECTORY: &str = "/bitnami/kafka/data";
const WURSTMEISTER_MOUNT: &str = "/kafka";
const WURSTMEISTER_DIRECTORY: &str = "/kafka/data";
/// The data folders of the Confluent, official, Bitnami, wurstmeister and Debezium images of ZooKeeper.
const ZOOKEEPER_MOUNTS: [&str; 7] = [
    "/var/lib/zookeeper/data",
    "/var/lib/zookeeper",
    "/data",
    "/bitnami/zookeeper",
    "/opt/zookeeper-3.4.13/data",
    "/opt/zookeeper-3.4.6/data",
    "/zookeeper/data",
];

/// Returns the default of `log.dirs`, in the image. A node stays with its data when its settings change.
pub(super) fn data_directory(sources: &Sources, uses_zookeeper: bool) -> Result<&'static str, Problem> {
    let used = used_directory(&[DIRECTORY, BITNAMI_DIRECTORY, WURSTMEISTER_DIRECTORY])?;
    Ok(used.unwrap_or_else(|| new_directory(sources, uses_zookeeper)))
}

/// Returns the directory that the settings choose for a node without data.
pub(super) fn new_directory(sources: &Sources, uses_zookeeper: bool) -> &'static str {
    let has = |start| sources.environment.keys().any(|variable| variable.starts_with(start));
    if has(BITNAMI_PREFIX) || uses_zookeeper && has("ALLOW_PLAINTEXT_LISTENER") {
        BITNAMI_DIRECTORY
    } else if uses_zookeeper && first_mounted(&[WURSTMEISTER_MOUNT]).is_some() {
        WURSTMEISTER_DIRECTORY
    } else {
        DIRECTORY
    }
}

pub(super) fn used_directory<'a>(candidates: &[&'a str]) -> Result<Option<&'a str>, Problem> {
    let is_used = |path: &&str| [NODE_FILE, NODE_COPY_FILE].iter().any(|file| Path::new(path).join(file).exists());
    let used: Vec<_> = candidates.iter().copied().filter(is_used).collect();
    if used.len() > 1 { Err(Problem::SeveralUsedDirectories(used.join(" and "))) } else { Ok(used.first().copied()) }
}

pub(super) fn holds_topic(directory: &Path) -> bool {
    fs::read_dir(directory).into_iter().flatten().flatten().any(|entry| entry.path().join(TOPIC_FILE).exists())
}

/// Returns the folder that a real ZooKeeper would have its data in, or else one in a volume of the image.
pub(super) fn zookeeper_directory(sources: &Sources) -> PathBuf {
    let is_bitnami = sources.environment.contains_key("ALLOW_ANONYMOUS_LOGIN");
    let default = if is_bitnami { "/bitnami/zookeeper" } else { "/var/lib/kafka/zookeeper" };
    first_mounted(&ZOOKEEPER_MOUNTS).unwrap_or(default).into()
}

fn first_mounted(folders: &[&'static str]) -> Option<&'static str> {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    folders.iter().copied().find(|folder| mounts.lines().any(|line| line.split(' ').nth(1) == Some(folder)))
}
