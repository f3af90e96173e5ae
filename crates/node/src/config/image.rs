//! Where a node in the container image keeps its data: at the place where a compose file that was written for another
//! image mounts its volume.

use std::fs;
use std::path::PathBuf;

use super::sources::{BITNAMI_PREFIX, Sources};

const DIRECTORY: &str = "/var/lib/kafka/data";
const BITNAMI_DIRECTORY: &str = "/bitnami/kafka/data";
const WURSTMEISTER_MOUNT: &str = "/kafka";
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

/// Returns the default of `log.dirs`, in the image.
pub(super) fn data_directory(sources: &Sources, uses_zookeeper: bool) -> String {
    let has = |start| sources.environment.keys().any(|variable| variable.starts_with(start));
    if has(BITNAMI_PREFIX) || uses_zookeeper && has("ALLOW_PLAINTEXT_LISTENER") {
        BITNAMI_DIRECTORY.to_owned()
    } else if uses_zookeeper && first_mounted(&[WURSTMEISTER_MOUNT]).is_some() {
        format!("{WURSTMEISTER_MOUNT}/data")
    } else {
        DIRECTORY.to_owned()
    }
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
