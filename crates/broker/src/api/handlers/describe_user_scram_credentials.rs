//! DescribeUserScramCredentials lists the SCRAM users and their mechanisms.

use highwater_metadata::access::{Operation, User};
use highwater_metadata::display::Excerpt;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse};
use kafka_protocol::protocol::StrBytes;

use crate::api::admin::{distinct, duplicate_resource, recent_snapshot, status};
use crate::api::convert::text;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::limits::check_name_count;
use crate::api::request::RequestContext;
use crate::error::AdminError;

pub struct DescribeUserScramCredentials;

impl Api for DescribeUserScramCredentials {
    type Request = DescribeUserScramCredentialsRequest;

    const VERSIONS: Versions = Versions::new(0, 0);
    const ACCESS: Access = Access::Cluster(Operation::Describe);

    fn check_limits(_: &RequestContext<'_>, request: &DescribeUserScramCredentialsRequest) -> Result<(), AdminError> {
        check_name_count(request.users.as_ref().map_or(0, Vec::len), "users")
    }

    fn error_response(
        _: &DescribeUserScramCredentialsRequest,
        _: i16,
        error: &mut ApiError,
    ) -> DescribeUserScramCredentialsResponse {
        let response = DescribeUserScramCredentialsResponse::default();
        response.with_error_code(error.code).with_error_message(error.message())
    }

    async fn handle(
        cx: &RequestContext<'_>,
        request: DescribeUserScramCredentialsRequest,
    ) -> DescribeUserScramCredentialsResponse {
        let snapshot = recent_snapshot(cx.services).await;
        let users = &snapshot.image.users;
        let results = match request.users.filter(|wanted| !wanted.is_empty()) {
            None => users.iter().map(|(name, user)| describe(text(name), Ok(user))).collect(),
            Some(wanted) => {
                let wanted = distinct(wanted.into_iter().map(|user| user.name), Clone::clone).into_iter();
                let look_up = |name: &str| {
                    let message = || format!("there is no user called {}", Excerpt(name));
                    users.get(name).ok_or_else(|| AdminError::new(ResponseError::ResourceNotFound, message()))
                };
                let found =
                    wanted.map(|(name, once)| (once.map_err(duplicate_resource).and_then(|()| look_up(&name)), name));
                found.map(|(user, name)| describe(name, user)).collect()
            }
        };
        DescribeUserScramCredentialsResponse::default().with_error_message(None).with_results(results)
    }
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
