//! The users who log in with SCRAM.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Credential, Hash};

/// By name, without `User:`. Clones share them until one of them changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Users(Arc<BTreeMap<Arc<str>, Arc<User>>>);

/// A user exists for as long as it has a credential.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct User {
    /// One for each hash at most, in order.
    pub credentials: Vec<(Hash, Credential)>,
}

impl Users {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<&User> {
        self.0.get(name).map(Arc::as_ref)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &User)> {
        self.0.iter().map(|(name, user)| (&**name, &**user))
    }

    /// Sets a credential, or with `None` removes it.
    pub fn set(&mut self, name: &str, hash: Hash, credential: Option<&Credential>) {
        let users = Arc::make_mut(&mut self.0);
        let credentials = &mut Arc::make_mut(users.entry(name.into()).or_default()).credentials;
        credentials.retain(|(known, _)| *known != hash);
        credentials.extend(credential.map(|credential| (hash, credential.clone())));
        credentials.sort_by_key(|(hash, _)| *hash);
        if credentials.is_empty() {
            users.remove(name);
        }
    }
}

impl User {
    pub fn credential(&self, hash: Hash) -> Option<&Credential> {
        self.credentials.iter().find(|(known, _)| *known == hash).map(|(_, credential)| credential)
    }
}
