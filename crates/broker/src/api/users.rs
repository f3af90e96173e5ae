//! AlterUserScramCredentials and DescribeUserScramCredentials.

use highwater_metadata::Image;
use highwater_metadata::access::{Credential, CredentialChange, Hash, User};
use highwater_metadata::protocol::AdminRequest;
use highwater_metadata::words::Excerpt;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse, DescribeUserScramCredentialsRequest,
    DescribeUserScramCredentialsResponse,
};
use kafka_protocol::protocol::StrBytes;

use super::admin::{Errand, TIMEOUT, distinct, recent_view, status};
use super::{Call, text};
use crate::error::AdminError;

pub async fn alter_user_scram_credentials(
    call: &Call<'_>,
    request: AlterUserScramCredentialsRequest,
) -> AlterUserScramCredentialsResponse {
    let deletions = request.deletions.iter().map(|it| (&it.name, it.mechanism, None));
    let upsertions = request.upsertions.iter().map(|it| (&it.name, it.mechanism, Some(it)));
    let wanted = distinct(deletions.chain(upsertions), |(user, ..)| *user);
    let changes = wanted.iter().map(|((user, mechanism, upsertion), once)| {
        once.clone().map_err(duplicate)?;
        parse(user, *mechanism, *upsertion)
    });
    let changes = changes.collect();
    let was_removed = |change: &CredentialChange, before: &Image, after: &Image| {
        let held = [before, after].map(|image| image.credential(&change.user, change.hash).is_some());
        change.credential.is_none() && held == [true, false]
    };
    let alter = |changes| AdminRequest::ChangeCredentials { changes, by: call.caller.requester() };
    let outcomes = Errand::begin(call.context, TIMEOUT).await.decide(changes, false, alter, was_removed).await;
    let results = wanted.iter().zip(outcomes).map(|(((user, ..), _), outcome)| {
        let (code, message) = status(outcome);
        let result = AlterUserScramCredentialsResult::default().with_user((*user).clone());
        result.with_error_code(code).with_error_message(message)
    });
    AlterUserScramCredentialsResponse::default().with_results(results.collect())
}

pub async fn describe_user_scram_credentials(
    call: &Call<'_>,
    request: DescribeUserScramCredentialsRequest,
) -> DescribeUserScramCredentialsResponse {
    let view = recent_view(call.context).await;
    let users = &view.image.users;
    let results = match request.users.filter(|wanted| !wanted.is_empty()) {
        None => users.iter().map(|(name, user)| describe(text(name), Ok(user))).collect(),
        Some(wanted) => {
            let wanted = distinct(wanted.into_iter().map(|user| user.name), Clone::clone).into_iter();
            let look_up = |name: &str| {
                let message = || format!("there is no user called {}", Excerpt(name));
                users.get(name).ok_or_else(|| AdminError::new(ResponseError::ResourceNotFound, message()))
            };
            let found = wanted.map(|(name, once)| (once.map_err(duplicate).and_then(|()| look_up(&name)), name));
            found.map(|(user, name)| describe(name, user)).collect()
        }
    };
    DescribeUserScramCredentialsResponse::default().with_error_message(None).with_results(results)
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

fn duplicate(refused: AdminError) -> AdminError {
    AdminError::new(ResponseError::DuplicateResource, refused.message)
}

fn describe(name: StrBytes, user: Result<&User, AdminError>) -> DescribeUserScramCredentialsResult {
    let credentials = user.iter().flat_map(|user| &user.credentials).map(|(hash, credential)| {
        let iterations = credential.iterations.try_into().unwrap_or(i32::MAX);
        CredentialInfo::default().with_mechanism(hash.code()).with_iterations(iterations)
    });
    let result = DescribeUserScramCredentialsResult::default().with_credential_infos(credentials.collect());
    let (code, message) = status(user.map(drop));
    result.with_user(name).with_error_code(code).with_error_message(message)
}
