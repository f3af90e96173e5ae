//! The users who log in with SCRAM.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use highwater_security::StoredUsers;
use highwater_security::sasl::SaltShapes;
use serde::{Deserialize, Serialize};

use super::{Credential, Hash, check_text};

/// The SCRAM users, by name without `User:`. Clones share them until one of them changes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Users {
    by_name: Arc<BTreeMap<Arc<str>, Arc<User>>>,
    /// This is computed at the first login after a change.
    #[serde(skip)]
    salt_shapes: Arc<OnceLock<SaltShapes>>,
}

/// A user exists for as long as it has a credential.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct User {
    /// There is at most one for each hash, sorted by hash.
    pub credentials: Vec<(Hash, Credential)>,
}

/// Sets one credential of a user, or with `None` removes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CredentialChange {
    pub user: String,
    pub hash: Hash,
    pub credential: Option<Credential>,
}

impl Users {
    pub fn len(&self) -> usize {
        self.by_name.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<&User> {
        self.by_name.get(name).map(Arc::as_ref)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &User)> {
        self.by_name.iter().map(|(name, user)| (&**name, &**user))
    }

    pub fn apply(&mut self, change: &CredentialChange) {
        let name = change.user.as_str();
        let hash = change.hash;
        let credential = change.credential.as_ref();
        self.salt_shapes = Arc::default();
        let users = Arc::make_mut(&mut self.by_name);
        let credentials = &mut Arc::make_mut(users.entry(name.into()).or_default()).credentials;
        credentials.retain(|(known, _)| *known != hash);
        credentials.extend(credential.map(|credential| (hash, credential.clone())));
        credentials.sort_by_key(|(hash, _)| *hash);
        if credentials.is_empty() {
            users.remove(name);
        }
    }
}

impl PartialEq for Users {
    fn eq(&self, other: &Self) -> bool {
        self.by_name == other.by_name
    }
}

impl StoredUsers for Users {
    fn credential(&self, user: &str, hash: Hash) -> Option<&Credential> {
        self.get(user)?.credential(hash)
    }

    fn salt_shapes(&self) -> &SaltShapes {
        let credentials = self.by_name.values().flat_map(|user| &user.credentials);
        self.salt_shapes.get_or_init(|| SaltShapes::count(credentials.map(|(hash, credential)| (*hash, credential))))
    }
}

impl User {
    pub fn credential(&self, hash: Hash) -> Option<&Credential> {
        self.credentials.iter().find(|(known, _)| *known == hash).map(|(_, credential)| credential)
    }
}

impl CredentialChange {
    const LONGEST_NAME: usize = 255;
    const LONGEST_SALT: usize = 256;

    /// Validates the change before it is stored.
    pub fn check(&self) -> Result<(), String> {
        check_text("user name", &self.user, Self::LONGEST_NAME)?;
        let Some(Credential { salt, iterations, .. }) = &self.credential else { return Ok(()) };
        if !Credential::ITERATIONS.contains(iterations) {
            let (least, most) = Credential::ITERATIONS.into_inner();
            Err(format!("a credential needs {least} to {most} iterations"))
        } else if !(1..=Self::LONGEST_SALT).contains(&salt.len()) {
            Err(format!("a salt needs 1 to {} bytes, not {}", Self::LONGEST_SALT, salt.len()))
        } else {
            Ok(())
        }
    }
}
