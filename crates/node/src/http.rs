//! The routes on `http.listener`: health checks, metrics and the page.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use tokio::net::TcpListener;
use tokio::sync::Mutex;
use tracing::error;

use crate::run::Roles;
use crate::{group_lag, metrics};

const METRICS_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(crate) async fn serve(listener: TcpListener, roles: Arc<Roles>) {
    let turn = Arc::new(Mutex::new(()));
    let routes = Router::new()
        .route("/health/live", get("live\n"))
        .route("/health/ready", get(ready))
        .route("/metrics", get(move |State(roles)| scrape(roles, turn)))
        .with_state(roles.clone())
        .merge(highwater_page::routes(move || locate_brokers(&roles)));
    if let Err(error) = axum::serve(listener, routes).await {
        error!("http.listener has stopped: {error}");
    }
}

/// A node's own state decides this, so that one death does not turn its peers red.
async fn ready(State(roles): State<Arc<Roles>>) -> (StatusCode, &'static str) {
    let obstacle = match (roles.broker.get(), roles.controller.get()) {
        _ if roles.stop.is_cancelled() => "stopping\n",
        (Some(broker), _) if !broker.is_ready() => "waiting for the controllers to admit this broker\n",
        (None, Some(controller)) if !roles.is_broker() && !controller.status().ready => "waiting for a quorum\n",
        (None, controller) if roles.is_broker() || controller.is_none() => "starting\n",
        _ => return (StatusCode::OK, "ready\n"),
    };
    (StatusCode::SERVICE_UNAVAILABLE, obstacle)
}

/// A scrape walks every partition, so it runs off the async workers, and one at a time.
async fn scrape(roles: Arc<Roles>, turn: Arc<Mutex<()>>) -> impl IntoResponse {
    let turn = turn.lock_owned().await;
    let group_lag = match (roles.broker.get(), &roles.broker_address) {
        (Some(broker), Some(address)) => group_lag::measure(broker, address).await,
        _ => None,
    };
    let text = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        metrics::render(&roles, group_lag.unwrap_or_default())
    });
    match text.await {
        Ok(Ok(text)) => Ok(([(header::CONTENT_TYPE, METRICS_TYPE)], text)),
        _ => Err(StatusCode::INTERNAL_SERVER_ERROR),
    }
}

/// Every node can reach these addresses, which is not true of the ones that clients are given.
fn locate_brokers(roles: &Roles) -> highwater_page::Brokers {
    let image = roles.broker.get().map(|broker| broker.image()).or_else(|| Some(roles.controller.get()?.image()));
    let brokers = image.iter().flat_map(|image| image.brokers.values()).filter_map(|broker| {
        Some((broker.id, broker.profile.listeners.get(&broker.profile.inter_broker_listener)?.to_string()))
    });
    brokers.collect()
}
