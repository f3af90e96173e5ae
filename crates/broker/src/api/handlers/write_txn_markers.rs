//! WriteTxnMarkers lets an operator abort a transaction. Coordinators send their own markers over gRPC, and nobody else
//! may commit.

use highwater_metadata::access::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::write_txn_markers_request::WritableTxnMarker;
use kafka_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use kafka_protocol::messages::{WriteTxnMarkersRequest, WriteTxnMarkersResponse};

use crate::api::definition::{Access, Api, ApiError, Versions};
use crate::api::groups::code;
use crate::api::limits::check_change_count;
use crate::api::request::RequestContext;
use crate::api::transactions::{check_enabled, producer};
use crate::error::AdminError;

/// From this `transaction.version` on, a marker's epoch is one above that of the transaction that it ends (KIP-1228).
const RAISED_EPOCH_SINCE: i8 = 2;

pub struct WriteTxnMarkers;

impl Api for WriteTxnMarkers {
    type Request = WriteTxnMarkersRequest;

    const VERSIONS: Versions = Versions::new(1, 2);
    const ACCESS: Access = Access::PerResource("Alter or ClusterAction on the cluster");

    fn check_limits(cx: &RequestContext<'_>, request: &WriteTxnMarkersRequest) -> Result<(), AdminError> {
        if !cx.client.permissions(&cx.services.snapshot()).allows(Operation::ClusterAction, Resource::Cluster) {
            cx.client.require(Operation::Alter, Resource::Cluster)?;
        }
        check_change_count(cx, partitions(request).count(), "partitions")
    }

    fn error_response(request: &WriteTxnMarkersRequest, _: i16, error: &mut ApiError) -> WriteTxnMarkersResponse {
        respond(request, || error.code)
    }

    async fn handle(cx: &RequestContext<'_>, request: WriteTxnMarkersRequest) -> WriteTxnMarkersResponse {
        let mut codes = Vec::new();
        for (marker, topic, index) in partitions(&request).collect::<Vec<_>>() {
            codes.push(code(&abort(cx, marker, topic, index).await));
        }
        let mut codes = codes.into_iter();
        respond(&request, || codes.next().unwrap_or_default())
    }
}

async fn abort(
    cx: &RequestContext<'_>,
    marker: &WritableTxnMarker,
    topic: &str,
    index: i32,
) -> Result<(), ResponseError> {
    if marker.transaction_result {
        return Err(ResponseError::InvalidRequest);
    }
    check_enabled(cx).await.map_err(|refusal| refusal.error)?;
    let partition = cx.services.snapshot().topic_named(topic).and_then(|topic| topic.leader_partition(index).cloned());
    let partition = partition.map_err(|error| error.response_error())?;
    let is_raised = marker.transaction_version >= RAISED_EPOCH_SINCE;
    let producer = producer(marker.producer_id, marker.producer_epoch.saturating_sub(is_raised.into()));
    cx.services.transactions.abort_for_operator(&partition, producer, marker.coordinator_epoch).await
}

fn partitions(request: &WriteTxnMarkersRequest) -> impl Iterator<Item = (&WritableTxnMarker, &str, i32)> {
    let topics = request.markers.iter().flat_map(|marker| marker.topics.iter().map(move |topic| (marker, topic)));
    topics.flat_map(|(marker, topic)| {
        topic.partition_indexes.iter().map(move |&index| (marker, topic.name.as_str(), index))
    })
}

fn respond(request: &WriteTxnMarkersRequest, mut next_code: impl FnMut() -> i16) -> WriteTxnMarkersResponse {
    let markers = request.markers.iter().map(|marker| {
        let topics = marker.topics.iter().map(|topic| {
            let partitions = topic.partition_indexes.iter().map(|&index| {
                WritableTxnMarkerPartitionResult::default().with_partition_index(index).with_error_code(next_code())
            });
            WritableTxnMarkerTopicResult::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
        });
        WritableTxnMarkerResult::default().with_producer_id(marker.producer_id).with_topics(topics.collect())
    });
    WriteTxnMarkersResponse::default().with_markers(markers.collect())
}
