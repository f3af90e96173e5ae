//! ListTransactions lists the transactional ids that this broker coordinates.

use std::collections::BTreeSet;

use highwater_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_transactions_response::TransactionState as Listed;
use kafka_protocol::messages::{ListTransactionsRequest, ListTransactionsResponse};
use regex_lite::{Regex, RegexBuilder};

use crate::api::convert::copy_text;
use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::request::RequestContext;
use crate::transaction::Command;
use crate::transaction::state::{Listing, TransactionState};

/// Kafka has these states too, and an id never shows in them.
const OTHER_STATES: [&str; 2] = ["Dead", "PrepareEpochFence"];
/// Matching takes time in proportion to the size of the compiled pattern.
const MAX_PATTERN_BYTES: usize = 16 << 10;

pub struct ListTransactions;

impl Api for ListTransactions {
    type Request = ListTransactionsRequest;

    const VERSIONS: Versions = Versions::new(0, 2);
    const ACCESS: Access = Access::PerResource("Lists the transactional ids that the caller may describe");

    fn error_response(_: &ListTransactionsRequest, _: i16, error: &mut ApiError) -> ListTransactionsResponse {
        ListTransactionsResponse::default().with_error_code(error.code)
    }

    async fn handle(cx: &RequestContext<'_>, request: ListTransactionsRequest) -> ListTransactionsResponse {
        let is_known =
            |name: &str| TransactionState::ALL.iter().any(|it| it.name() == name) || OTHER_STATES.contains(&name);
        let unknown = request.state_filters.iter().filter(|name| !is_known(name)).cloned().collect();
        let response = ListTransactionsResponse::default().with_unknown_state_filters(unknown);
        match list(cx, &request).await {
            Ok(listings) => {
                let listed = listings.into_iter().map(|listing| {
                    Listed::default()
                        .with_transactional_id(copy_text(&listing.id).into())
                        .with_producer_id(listing.producer_id.0.into())
                        .with_transaction_state(listing.state.name().into())
                });
                response.with_transaction_states(listed.collect())
            }
            Err(error) => response.with_error_code(error.code()),
        }
    }
}

async fn list(cx: &RequestContext<'_>, request: &ListTransactionsRequest) -> Result<Vec<Listing>, ResponseError> {
    let pattern = request.transactional_id_pattern.as_deref().filter(|pattern| !pattern.is_empty());
    let pattern = pattern.map(compile).transpose().map_err(|_| ResponseError::InvalidRegularExpression)?;
    let lists = cx.services.transactions.runtime.list(Command::List).await;
    let mut listings = lists.into_iter().collect::<Result<Vec<_>, _>>()?.concat();

    let states: BTreeSet<_> = request.state_filters.iter().map(|name| name.as_str()).collect();
    let producers: BTreeSet<_> = request.producer_id_filters.iter().map(|id| id.0).collect();
    let now = cx.services.env.wall_clock();
    let is_old_enough = |listing: &Listing| listing.started.is_some_and(|at| now.0 - at.0 > request.duration_filter);
    let snapshot = cx.services.snapshot();
    listings.retain(|listing| {
        (states.is_empty() || states.contains(listing.state.name()))
            && (producers.is_empty() || producers.contains(&listing.producer_id.0))
            && (request.duration_filter < 0 || is_old_enough(listing))
            && cx.client.permissions(&snapshot).allows(Operation::Describe, Resource::TransactionalId(&listing.id))
    });
    let Some(pattern) = pattern else { return Ok(listings) };
    let matching = move || listings.into_iter().filter(|listing| pattern.is_match(&listing.id)).collect();
    Ok(cx.services.env.blocking(matching).await)
}

/// As in Kafka, the pattern must match the whole id.
fn compile(pattern: &str) -> Result<Regex, regex_lite::Error> {
    let build = |pattern: &str| RegexBuilder::new(pattern).size_limit(MAX_PATTERN_BYTES).build();
    // The pattern is first checked by itself, since an unbalanced one could become valid inside the group.
    build(pattern).and_then(|_| build(&format!("^(?:{pattern})$")))
}
