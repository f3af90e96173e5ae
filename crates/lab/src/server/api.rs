//! The routes under `/v1/`, which are public. `docs/lab.md` describes them.

use std::sync::Arc;

use axum::extract::rejection::{JsonRejection, QueryRejection};
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::description::{describe, describe_node};
use crate::{Cluster, Error};

pub(super) type Reply = Result<Json<Value>, ApiError>;

/// A status, and one line that says why.
pub(super) struct ApiError(pub StatusCode, pub String);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct FaultRequest {
    fault: String,
}

#[derive(Deserialize)]
struct FindRequest {
    target: String,
}

pub(super) fn routes(cluster: Arc<Cluster>) -> Router {
    Router::new()
        .route("/v1/cluster", get(async |State(cluster): State<Arc<Cluster>>| Json(describe(&cluster))))
        .route("/v1/node", get(find))
        .route("/v1/events", get(list_events))
        .route("/v1/verdict", get(async |State(cluster): State<Arc<Cluster>>| Json(cluster.verdict().await)))
        .route("/v1/faults", post(async |State(cluster), request| apply(cluster, request).await).get(list_faults))
        .with_state(cluster)
}

pub(super) async fn apply(cluster: Arc<Cluster>, request: Result<Json<FaultRequest>, JsonRejection>) -> Reply {
    let Json(FaultRequest { fault }) = request?;
    // A caller that hangs up must not leave a fault half done.
    let applied = tokio::spawn(async move { cluster.fault(&fault).await }).await;
    let applied = applied.map_err(|error| ApiError(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))??;
    let mut reply = json!({ "nodes": applied.nodes(), "message": applied.to_string() });
    if let Some(armed) = applied.armed() {
        reply["id"] = armed.id().into();
    }
    Ok(Json(reply))
}

async fn list_faults(State(cluster): State<Arc<Cluster>>) -> Json<Value> {
    Json(json!({ "faults": cluster.faults(), "ended": cluster.ended_faults() }))
}

async fn list_events(State(cluster): State<Arc<Cluster>>) -> Json<Value> {
    Json(json!({ "events": super::timeline::lines(&cluster).await }))
}

async fn find(State(cluster): State<Arc<Cluster>>, request: Result<Query<FindRequest>, QueryRejection>) -> Reply {
    let request = request.map_err(|rejection| ApiError(rejection.status(), rejection.body_text()))?;
    Ok(Json(describe_node(cluster.node(cluster.find(&request.target).await?)?)))
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Invalid(_) | Error::UnknownNode(_) => StatusCode::BAD_REQUEST,
            Error::NotRunning(_) | Error::AlreadyRunning(_) | Error::Unavailable(_) => StatusCode::CONFLICT,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, error.to_string())
    }
}

impl From<JsonRejection> for ApiError {
    fn from(rejection: JsonRejection) -> Self {
        Self(StatusCode::BAD_REQUEST, rejection.body_text())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error": self.1 }))).into_response()
    }
}
