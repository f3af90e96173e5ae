//! The group APIs, between Kafka's messages in every served version and the coordinator's own.
//!
//! A decoded request shares its connection's buffer, so whatever the coordinator may keep is copied here.

mod admin;
mod find;
mod hidden_topics;
mod membership;
mod offsets;

use std::sync::Arc;

use highwater_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use tokio::sync::{Semaphore, SemaphorePermit};

pub use self::admin::{delete_groups, describe_groups, list_groups};
pub use self::find::find_coordinator;
pub use self::membership::{consumer_group_heartbeat, heartbeat, join_group, leave_group, sync_group};
pub use self::offsets::{offset_commit, offset_delete, offset_fetch};
use super::coordinator::{Answer, Identity, Outcome, Request};
use crate::api::Call;

/// A response about several groups takes no more of them once it has this many bytes.
const FULL_RESPONSE_BYTES: usize = 16 << 20;
/// What the rest get. Clients then ask again for just those.
const RESPONSE_FULL: ResponseError = ResponseError::CoordinatorLoadInProgress;

/// The way to a coordinator, for those who have the right that the request takes.
async fn ask(call: &Call<'_>, group: &str, request: Request) -> Outcome {
    let operation = match request {
        Request::Join(_) | Request::Sync(_) | Request::Heartbeat { .. } | Request::Leave(_) | Request::Commit(_) => {
            Operation::Read
        }
        Request::Fetch { .. } | Request::Describe => Operation::Describe,
        Request::DeleteOffsets(_) | Request::Delete => Operation::Delete,
    };
    call.caller.require(operation, Resource::Group(group))?;
    super::ask(call, group, request).await
}

fn code<T>(result: &Result<T, ResponseError>) -> i16 {
    result.as_ref().err().map_or(0, ResponseError::code)
}

/// The error code of each item of a request, which is the request's own if that failed as a whole.
fn item_codes(outcome: Outcome) -> impl FnMut() -> i16 {
    let whole = code(&outcome);
    let mut items = if let Ok(Answer::Each(items)) = outcome { items } else { Vec::new() }.into_iter();
    move || items.next().map_or(whole, |item| code(&item))
}

fn identity(member_id: &str, instance: Option<&str>) -> Identity {
    Identity { id: member_id.into(), instance: instance.map(Arc::from) }
}

fn text(text: &str) -> StrBytes {
    crate::api::text(text)
}

fn unexpected(answer: &Answer) -> ! {
    unreachable!("the coordinator gave the answer to another kind of request: {answer:?}")
}

/// An answer about several groups grows while it waits for their coordinators, and is charged to its connection only
/// once it is complete. So only a few are made at a time.
async fn turn_for(groups: usize) -> Option<SemaphorePermit<'static>> {
    static TURNS: Semaphore = Semaphore::const_new(2);
    if groups > 1 { TURNS.acquire().await.ok() } else { None }
}
