//! Accepts and limits HTTP connections.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::ConnectInfo;
use axum::{Extension, Router};
use highwater_env::Env;
use highwater_env::net::Listener;
use highwater_rpc::channel;
use highwater_rpc::handshake_limiter::HandshakeLimiter;
use highwater_security::ListenerSecurity;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::time::sleep;
use tracing::warn;

/// Each connection serves one request. Beyond this many the oldest is closed, so that stalled ones cannot fail a health
/// check.
const MAX_CONNECTIONS: usize = 64;
const MAX_HEAD_BYTES: usize = 16 << 10;
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves the routes. None of them reads a request's body.
pub(super) async fn serve(
    env: Env,
    mut listener: Box<dyn Listener>,
    guard: ListenerSecurity,
    routes: Router,
    descriptors: usize,
) {
    let shared = Arc::new((HandshakeLimiter::within(MAX_CONNECTIONS, descriptors, CONNECTION_TIMEOUT), guard));
    loop {
        let ticket = shared.0.acquire_permit().await;
        let (socket, address) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                if let Some(left_out) = env.log_limits.allow("failed HTTP accept") {
                    warn!("http.listener cannot accept a connection: {error}{left_out}");
                }
                sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        let shared = shared.clone();
        let routes = routes.clone();
        let host = env.host.clone();
        env.spawn(async move {
            let _ticket = ticket;
            let (unauthenticated, guard) = &*shared;
            let exchange = async {
                let (stream, _) = channel::accept(&host, socket, address, guard).await?;
                let service = TowerToHyperService::new(routes.layer(Extension(ConnectInfo(address))));
                let mut http = http1::Builder::new();
                http.keep_alive(false).max_buf_size(MAX_HEAD_BYTES).half_close(true);
                http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT);
                http.serve_connection(TokioIo::new(stream), service).await.ok()
            };
            unauthenticated.run_handshake(exchange).await;
        });
    }
}
