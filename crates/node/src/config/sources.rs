//! Gathering names and values from the file, the environment and the flags.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use highwater_metadata::settings::keys;

use super::{ConfigError, Problem, properties};

/// Set in the container image, which has defaults of its own.
const IMAGE_VARIABLE: &str = "HIGHWATER_IMAGE";
const IMAGE_FILE: &str = "/mnt/shared/config/server.properties";
pub(super) const BITNAMI_PREFIX: &str = "KAFKA_CFG_";
/// The prefixes of environment variables, from the lowest precedence to the highest.
const PREFIXES: [&str; 3] = ["KAFKA_", BITNAMI_PREFIX, "HIGHWATER_"];

/// The sources of settings. Each field overrides those before it.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    pub file: Option<PathBuf>,
    pub environment: BTreeMap<String, String>,
    /// Each override is `name=value`.
    pub overrides: Vec<String>,
}

/// Where one setting was given.
#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    File { path: PathBuf, line: usize },
    Variable(String),
    Flag,
}

pub(super) struct Entry {
    pub value: String,
    pub origin: Origin,
}

impl Sources {
    /// Returns the value of each name that has the highest precedence. An empty value unsets its name.
    pub(super) fn read(&self) -> Result<BTreeMap<String, Entry>, ConfigError> {
        let mut given = BTreeMap::new();
        let mut add = |name: &str, value: &str, origin| {
            let name = unquote(name).to_lowercase();
            match unquote(value) {
                // Here an empty value is Kafka's way to turn the check off.
                "" if !name.ends_with(keys::SSL_ENDPOINT_IDENTIFICATION_ALGORITHM.name()) => given.remove(&name),
                value => given.insert(name, Entry { value: value.to_owned(), origin }),
            };
        };
        let image_file = Some(Path::new(IMAGE_FILE)).filter(|path| self.in_image() && path.exists());
        if let Some(path) = self.file.as_deref().or(image_file) {
            for (name, value, origin) in properties::read(path)? {
                add(&name, &value, origin);
            }
        }
        let mut variables: Vec<_> = (self.environment.iter())
            .filter_map(|(variable, value)| Some((setting_of(variable)?, variable, value)))
            .collect();
        variables.sort();
        for ((_, name), variable, value) in variables {
            if let Some(path) = jaas_option(&name, value) {
                add(keys::JAVA_SECURITY_AUTH_LOGIN_CONFIG.name(), path, Origin::Variable(variable.clone()));
            }
            add(&name, value, Origin::Variable(variable.clone()));
        }
        for text in &self.overrides {
            // If the equals sign was mistyped, the rest of the text may be a secret.
            let name = || text.split([' ', ':']).next().unwrap_or_default().escape_debug().to_string();
            let no_value = || Problem::NoValue(name()).at(&Origin::Flag);
            let (name, value) = text.split_once('=').ok_or_else(no_value)?;
            add(name, value, Origin::Flag);
        }
        Ok(given)
    }

    pub(super) fn in_image(&self) -> bool {
        self.environment.get(IMAGE_VARIABLE).is_some_and(|value| !value.is_empty())
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File { path, line } => write!(f, "{}, line {line}", path.display()),
            Self::Variable(name) => write!(f, "{}", name.escape_debug()),
            Self::Flag => f.write_str("--override"),
        }
    }
}

/// Returns the precedence of an environment variable and the setting that it names, if it is meant for a node.
fn setting_of(variable: &str) -> Option<(usize, String)> {
    match variable {
        IMAGE_VARIABLE => None,
        "CLUSTER_ID" | "KAFKA_KRAFT_CLUSTER_ID" => Some((0, keys::CLUSTER_ID.name().to_owned())),
        _ => PREFIXES.iter().enumerate().rev().find_map(|(index, prefix)| {
            let words = variable.strip_prefix(prefix)?.to_lowercase().replace("___", "-");
            let parts: Vec<_> = words.split("__").map(|part| part.replace('_', ".")).collect();
            Some((index + 1, parts.join("_")))
        }),
    }
}

/// Returns the JAAS file that a variable such as `KAFKA_OPTS` passes to Java.
fn jaas_option<'a>(name: &str, value: &'a str) -> Option<&'a str> {
    let options = unquote(value).split_whitespace().filter(|_| name.ends_with("opts"));
    let mut properties = options.filter_map(|option| option.strip_prefix("-D")?.split_once('='));
    properties.rfind(|(property, _)| *property == keys::JAVA_SECURITY_AUTH_LOGIN_CONFIG.name()).map(|(_, path)| path)
}

/// Removes surrounding quotes. In a compose file's list of variables, quotes reach the process as part of the value.
pub(super) fn unquote(text: &str) -> &str {
    let text = text.trim();
    let mut pairs = [('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')].into_iter();
    pairs.find_map(|(open, close)| text.strip_prefix(open)?.strip_suffix(close)).map_or(text, str::trim)
}
