//! AlterUserScramCredentials sets or deletes the SCRAM credentials of users.

use highwater_metadata::MetadataImage;
use highwater_metadata::access::{Credential, CredentialChange, Hash, Operation};
use highwater_metadata::protocol::AdminRequest;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::{AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse};

use crate::api::admin::{AdminOperation, TIMEOUT, distinct, duplicate_resource, status};
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::limits::check_change_count;
use crate::api::request::RequestContext;
use crate::error::AdminError;

pub struct AlterUserScramCredentials;

impl Api for AlterUserScramCredentials {
    type Request = AlterUserScramCredentialsRequest;

    const VERSIONS: Versions = Versions::new(0, 0);
    const ACCESS: Access = Access::Cluster(Operation::Alter);

    fn check_limits(cx: &RequestContext<'_>, request: &AlterUserScramCredentialsRequest) -> Result<(), AdminError> {
        check_change_count(cx, request.deletions.len() + request.upsertions.len(), "credentials")
    }

    fn error_response(
        request: &AlterUserScramCredentialsRequest,
        _: i16,
        error: &mut ApiError,
    ) -> AlterUserScramCredentialsResponse {
        let users = request.deletions.iter().map(|it| &it.name).chain(request.upsertions.iter().map(|it| &it.name));
        let results = distinct(users, |user| *user).into_iter().map(|(user, _)| {
            let result = AlterUserScramCredentialsResult::default().with_user(user.clone());
            result.with_error_code(error.code).with_error_message(error.message())
        });
        AlterUserScramCredentialsResponse::default().with_results(results.collect())
    }

    async fn handle(
        cx: &RequestContext<'_>,
        request: AlterUserScramCredentialsRequest,
    ) -> AlterUserScramCredentialsResponse {
        let deletions = request.deletions.iter().map(|it| (&it.name, it.mechanism, None));
        let upsertions = request.upsertions.iter().map(|it| (&it.name, it.mechanism, Some(it)));
        let wanted = distinct(deletions.chain(upsertions), |(user, ..)| *user);
        let changes = wanted.iter().map(|((user, mechanism, upsertion), once)| {
            once.clone().map_err(duplicate_resource)?;
            parse(user, *mechanism, *upsertion)
        });
        let changes = changes.collect();
        let was_removed = |change: &CredentialChange, before: &MetadataImage, after: &MetadataImage| {
            let held = [before, after].map(|image| image.credential(&change.user, change.hash).is_some());
            change.credential.is_none() && held == [true, false]
        };
        let alter = |changes| AdminRequest::ChangeCredentials { changes, by: cx.client.requester() };
        let outcomes =
            AdminOperation::begin(cx.services, TIMEOUT).await.decide(changes, false, alter, was_removed).await;
        let results = wanted.iter().zip(outcomes).map(|(((user, ..), _), outcome)| {
            let (code, message) = status(outcome);
            let result = AlterUserScramCredentialsResult::default().with_user((*user).clone());
            result.with_error_code(code).with_error_message(message)
        });
        AlterUserScramCredentialsResponse::default().with_results(results.collect())
    }
}

/// The salted password, which is enough to log in, goes no further than this.
fn parse(
    user: &str,
    mechanism: i8,
    upsertion: Option<&ScramCredentialUpsertion>,
) -> Result<CredentialChange, AdminError> {
    let unacceptable = |problem: String| AdminError::new(ResponseError::UnacceptableCredential, problem);
    let hash = Hash::from_code(mechanism).ok_or_else(|| {
        let message = format!("there is no SCRAM mechanism {mechanism}; use 1 for SHA-256 or 2 for SHA-512");
        AdminError::new(ResponseError::UnsupportedSaslMechanism, message)
    })?;
    let credential = upsertion.map(|ScramCredentialUpsertion { iterations, salt, salted_password, .. }| {
        if salted_password.len() != hash.output_len() {
            return Err(unacceptable(format!("a salted password for this mechanism has {} bytes", hash.output_len())));
        }
        let iterations = u32::try_from(*iterations).unwrap_or(0);
        Ok(Credential::from_salted_password(hash, salted_password, salt.to_vec(), iterations))
    });
    let change = CredentialChange { user: user.to_owned(), hash, credential: credential.transpose()? };
    change.check().map_err(unacceptable)?;
    Ok(change)
}
