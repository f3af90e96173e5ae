//! The SCRAM users that a cluster stores.

use highwater_security::sasl::{self, Credential, Hash};
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::{AlterUserScramCredentialsRequest, DescribeUserScramCredentialsRequest};

use super::{Admin, only};
use crate::Mechanism;
use crate::error::{Error, ErrorCode, check_explained};

const NEEDS_SCRAM: &str = "a stored user needs SCRAM-SHA-256, SCRAM-SHA-512 or both";

/// A user that the cluster stores. PLAIN users from a broker's configuration are not among them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct User {
    /// The name. Access rules call this user `User:NAME`.
    pub name: String,
    /// The mechanisms that the user has a password for.
    pub mechanisms: Vec<Mechanism>,
    /// For each of those, how many times the password was hashed.
    pub iterations: Vec<i32>,
}

impl Admin {
    /// Lists the users, in order of name.
    pub async fn list_users(&self) -> Result<Vec<User>, Error> {
        let request = DescribeUserScramCredentialsRequest::default().with_users(None);
        self.ask_controller("listing users", &request, |response| {
            check_explained(response.error_code, &response.error_message, "the users")?;
            let users = response.results.iter().map(|user| {
                check_explained(user.error_code, &user.error_message, format_args!("user {}", user.user.as_str()))?;
                let held = |hash: Hash| user.credential_infos.iter().find(|held| held.mechanism == hash.code());
                let held = Mechanism::SCRAM.iter().filter_map(|each| Some((*each, held(hash(*each)?)?.iterations)));
                let (mechanisms, iterations) = held.unzip();
                Ok(User { name: user.user.to_string(), mechanisms, iterations })
            });
            let mut users = users.collect::<Result<Vec<_>, Error>>()?;
            users.sort_unstable_by(|left, right| left.name.cmp(&right.name));
            Ok(users)
        })
        .await
    }

    /// Creates a user or changes its password, for some or all of [`Mechanism::SCRAM`]. It loses the others, so that no
    /// older password stays valid. The password is salted here, and not sent.
    ///
    /// Each mechanism takes a request of its own. After a failure, call it again.
    pub async fn set_user(&self, name: &str, password: &str, mechanisms: &[Mechanism]) -> Result<(), Error> {
        let wanted: Option<Vec<_>> = mechanisms.iter().copied().map(hash).collect();
        let wanted = wanted.filter(|wanted| !wanted.is_empty());
        let wanted = wanted.ok_or_else(|| unacceptable(name, NEEDS_SCRAM))?;
        let (kept, lost): (Vec<_>, Vec<_>) = Hash::ALL.into_iter().partition(|hash| wanted.contains(hash));
        let upsertions = kept.into_iter().map(|hash| upsertion(name, password, hash, None));
        let deletions = lost.into_iter().map(|hash| Ok(deletion(name, hash)));
        let requests = upsertions.chain(deletions).collect::<Result<Vec<_>, Error>>()?;
        self.alter_user("setting a password", name, &requests).await
    }

    /// Sets a user's password for one mechanism, and keeps any for the other. The default is 4096 iterations.
    pub async fn set_credential(
        &self,
        name: &str,
        mechanism: Mechanism,
        password: &str,
        iterations: Option<u32>,
    ) -> Result<(), Error> {
        let hash = hash(mechanism).ok_or_else(|| unacceptable(name, NEEDS_SCRAM))?;
        self.alter_user("setting a password", name, &[upsertion(name, password, hash, iterations)?]).await
    }

    /// Deletes a user's password for one mechanism.
    pub async fn delete_credential(&self, name: &str, mechanism: Mechanism) -> Result<(), Error> {
        let hash = hash(mechanism).ok_or_else(|| unacceptable(name, NEEDS_SCRAM))?;
        self.alter_user("deleting a password", name, &[deletion(name, hash)]).await
    }

    /// Deletes a user, and leaves its access rules. One that does not exist has the code
    /// [`RESOURCE_NOT_FOUND`](ErrorCode::RESOURCE_NOT_FOUND).
    pub async fn delete_user(&self, name: &str) -> Result<(), Error> {
        self.alter_user("deleting a user", name, &Hash::ALL.map(|hash| deletion(name, hash))).await
    }

    /// Sends each change in its own request, because Kafka allows only one change to a user per request. The requests
    /// share a connection, because the caller may be that user.
    async fn alter_user(
        &self,
        doing: &'static str,
        name: &str,
        requests: &[AlterUserScramCredentialsRequest],
    ) -> Result<(), Error> {
        let subject = format!("user {name}");
        self.ask_controller_each(doing, requests, |responses| {
            let mut outcome = Err(Error::refused(ErrorCode::RESOURCE_NOT_FOUND, &subject));
            for response in responses {
                let result = only(response.results, &subject)?;
                if result.error_code != ErrorCode::RESOURCE_NOT_FOUND.number() {
                    check_explained(result.error_code, &result.error_message, &subject)?;
                    outcome = Ok(());
                }
            }
            outcome
        })
        .await
    }
}

fn hash(mechanism: Mechanism) -> Option<Hash> {
    match mechanism.internal() {
        sasl::Mechanism::Scram(hash) => Some(hash),
        sasl::Mechanism::Plain => None,
    }
}

fn unacceptable(name: &str, message: &str) -> Error {
    Error::Refused {
        code: ErrorCode::UNACCEPTABLE_CREDENTIAL,
        subject: format!("user {name}"),
        message: Some(message.to_owned()),
    }
}

fn upsertion(
    name: &str,
    password: &str,
    hash: Hash,
    iterations: Option<u32>,
) -> Result<AlterUserScramCredentialsRequest, Error> {
    if password.is_empty() {
        return Err(unacceptable(name, "the password is empty"));
    }
    let (least, most) = Credential::ITERATIONS.into_inner();
    let iterations = iterations.unwrap_or(least);
    if !Credential::ITERATIONS.contains(&iterations) {
        return Err(unacceptable(name, &format!("the iterations must be from {least} to {most}")));
    }
    let salt = Credential::random_salt();
    let upsertion = ScramCredentialUpsertion::default()
        .with_name(name.to_owned().into())
        .with_mechanism(hash.code())
        .with_iterations(iterations.cast_signed())
        .with_salted_password(hash.salt_password(password.as_bytes(), &salt, iterations).into())
        .with_salt(salt.into());
    Ok(AlterUserScramCredentialsRequest::default().with_upsertions(vec![upsertion]))
}

fn deletion(name: &str, hash: Hash) -> AlterUserScramCredentialsRequest {
    let deletion = ScramCredentialDeletion::default().with_name(name.to_owned().into()).with_mechanism(hash.code());
    AlterUserScramCredentialsRequest::default().with_deletions(vec![deletion])
}
