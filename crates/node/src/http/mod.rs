//! The routes on `http.listener`: health checks, metrics and the page.

mod hosts;
mod login;
mod server;

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use highwater_client::admin::RecordEnds;
use highwater_env::net::Listener;
use highwater_env::{Env, Host};
use highwater_metadata::display::Excerpt;
use highwater_page::Records;
use highwater_security::ListenerSecurity;
use highwater_security::tls::Acceptor;
use tokio::sync::Mutex;
use tracing::warn;

use self::login::Denied;
pub(crate) use self::login::HttpAuth;
use crate::roles::Roles;
use crate::{group_lag, metrics};

const METRICS_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(crate) struct Http {
    pub socket: Box<dyn Listener>,
    pub tls: Option<Acceptor>,
    pub auth: HttpAuth,
    /// The listener's share of the limit on open files.
    pub descriptors: usize,
}

struct Shared {
    env: Env,
    roles: Arc<Roles>,
    auth: HttpAuth,
    /// One scrape at a time holds this, and leaves the next what it has found for the group lag.
    scraping: Arc<Mutex<RecordEnds>>,
}

impl Http {
    pub fn start(self, env: Env, roles: Arc<Roles>) {
        let shared =
            Arc::new(Shared { env: env.clone(), roles: roles.clone(), auth: self.auth, scraping: Arc::default() });
        let credentials = roles.to_brokers.clone();
        let locate = move || locate_brokers(&roles);
        // The page asks for no login, or only for the right to describe, so it must show no records.
        let views = highwater_page::view_routes(credentials.clone(), Records::Hidden, locate.clone());
        let page = highwater_page::routes(credentials, locate).merge(views);
        let routes = Router::new()
            .route("/health/live", get("live\n"))
            .route("/health/ready", get(ready))
            .route("/metrics", get(scrape))
            .with_state(shared.clone())
            .merge(page.route_layer(middleware::from_fn_with_state(shared, require_login)));
        let guard = ListenerSecurity { tls: self.tls, sasl: None };
        env.spawn(server::serve(env.clone(), self.socket, guard, routes, self.descriptors));
    }
}

async fn require_login(
    State(shared): State<Arc<Shared>>,
    ConnectInfo(from): ConnectInfo<SocketAddr>,
    request: Request,
    next: Next,
) -> Result<Response, Denied> {
    let (head, body) = request.into_parts();
    shared.auth.check(&shared.env, shared.roles.image(), &head.headers, from).await?;
    Ok(next.run(Request::from_parts(head, body)).await)
}

/// Answers the readiness check from the node's own state, so that one failed node does not make its peers unready.
async fn ready(State(shared): State<Arc<Shared>>) -> (StatusCode, &'static str) {
    let roles = &shared.roles;
    let obstacle = match (roles.broker.get(), roles.controller.get()) {
        _ if roles.stop.is_cancelled() => "stopping\n",
        (Some(broker), _) if !broker.is_ready() => "waiting for the controllers to admit this broker\n",
        (None, Some(controller)) if !roles.is_broker() && !controller.status().ready => "waiting for a quorum\n",
        (None, controller) if roles.is_broker() || controller.is_none() => "starting\n",
        _ => return (StatusCode::OK, "ready\n"),
    };
    (StatusCode::SERVICE_UNAVAILABLE, obstacle)
}

/// Serves `/metrics`. A scrape visits every partition, so scrapes run on a blocking thread, one at a time.
async fn scrape(
    State(shared): State<Arc<Shared>>,
    ConnectInfo(from): ConnectInfo<SocketAddr>,
    headers: HeaderMap,
) -> Response {
    let roles = shared.roles.clone();
    let with_names = match shared.auth.check(&shared.env, roles.image(), &headers, from).await {
        Ok(()) => true,
        Err(Denied::UnknownHost) if hosts::is_scraper(&headers) => true,
        Err(Denied::UnknownHost) => {
            warn_of_unknown_host(&shared.env, &headers, from);
            false
        }
        Err(Denied::NoLogin) => false,
        Err(denied) => return denied.into_response(),
    };
    let turn = shared.scraping.clone().lock_owned().await;
    let group_lag = match (roles.broker.get(), &roles.broker_address) {
        (Some(broker), Some(address)) if with_names => {
            group_lag::measure(broker, address, &roles.to_brokers, &turn).await
        }
        _ => group_lag::GroupLag::default(),
    };
    let text = shared.env.blocking(move || {
        let _turn = turn;
        metrics::render(&roles, with_names, group_lag)
    });
    match text.await {
        Ok(text) => ([(header::CONTENT_TYPE, METRICS_TYPE)], text).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

fn warn_of_unknown_host(node: &Host, headers: &HeaderMap, from: SocketAddr) {
    if let Some(left_out) = node.log_limits.allow("unknown HTTP host") {
        let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
        warn!(
            "{from} gets only the metrics that name no topic or group, because it asks for the host {}; if that is \
             this node, add it to http.allowed.hosts{left_out}",
            Excerpt(host)
        );
    }
}

/// Returns the brokers' inter-broker addresses. Every node can reach those, which is not true of the addresses for
/// clients.
fn locate_brokers(roles: &Roles) -> highwater_page::Brokers {
    let image = roles.image();
    let brokers = image.brokers.values().filter_map(|broker| {
        Some((broker.id, broker.profile.listeners.get(&broker.profile.inter_broker_listener)?.to_string()))
    });
    brokers.collect()
}
