//! EndTxn commits or aborts a transaction. It succeeds once the outcome is stored, and the markers follow.

use kafka_protocol::messages::{EndTxnRequest, EndTxnResponse};

use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::groups::unexpected;
use crate::api::request::RequestContext;
use crate::api::transactions::{code_for, producer, send_to_transaction};
use crate::transaction::state::{End, TransactionRequest, TransactionResponse};

const FENCED_SINCE: i16 = 2;
const RAISES_EPOCH_SINCE: i16 = 5;

pub struct EndTxn;

impl Api for EndTxn {
    type Request = EndTxnRequest;

    const VERSIONS: Versions = Versions::new(0, 5);
    const ACCESS: Access = Access::PerResource("Write on the transactional id");

    fn error_response(_: &EndTxnRequest, _: i16, error: &mut ApiError) -> EndTxnResponse {
        EndTxnResponse::default().with_error_code(error.code)
    }

    async fn handle(cx: &RequestContext<'_>, request: EndTxnRequest) -> EndTxnResponse {
        let end = End {
            producer: producer(request.producer_id, request.producer_epoch),
            commit: request.committed,
            raises_epoch: cx.version >= RAISES_EPOCH_SINCE,
            connection: cx.client.id,
            unused_id: None,
        };
        let response = EndTxnResponse::default();
        match send_to_transaction(cx, &request.transactional_id, TransactionRequest::End(end)).await {
            Ok(TransactionResponse::Producer(next)) if end.raises_epoch => {
                response.with_producer_id(next.id.0.into()).with_producer_epoch(next.epoch)
            }
            Ok(TransactionResponse::Producer(_)) => response,
            Ok(other) => unexpected(&other),
            Err(error) => response.with_error_code(code_for(error, cx.version >= FENCED_SINCE)),
        }
    }
}
