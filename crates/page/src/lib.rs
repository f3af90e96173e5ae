//! The live page: its files, and the picture of a cluster that it draws. Nodes and the lab both serve it.
//!
//! This crate is internal to Highwater: its items may change in any release. So may everything under `/page/`, which is
//! between the page and the binary that it came from.

mod assets;
pub mod glossary;
mod observer;
mod picture;
mod poller;
mod recording;
mod views;

use std::sync::Arc;

use axum::extract::Query;
use axum::http::{StatusCode, header};
use axum::routing::get;
use axum::{Json, Router};
use highwater_metadata::NodeId;
use highwater_security::Credentials;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::observer::Observer;
pub use self::picture::{Selection, Tone};
pub use self::recording::{Note, NoteKind, Outcome, Recorder};
pub use self::views::{Records, ViewChoice, ViewSource, view_routes};

/// Each broker, and the `run_handshake:port` at which it speaks Kafka's protocol.
pub type Brokers = Vec<(NodeId, String)>;

/// Only the page's own files may run or load, and no other site may frame its buttons.
const POLICY: &str = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'";
const CLIENT_ID: &str = "highwater-page";
/// However many pages are open, the brokers are queried for at most this many at a time.
const CONCURRENT_PICTURES: usize = 4;

/// Returns the page's routes. `locate` names the cluster's current brokers, and `credentials` authenticate to them.
/// These routes change nothing in the cluster, and do not authenticate their caller.
pub fn routes(credentials: Credentials, locate: impl Fn() -> Brokers + Send + Sync + 'static) -> Router {
    let shared = Arc::new((locate, Mutex::new(None::<Arc<Observer>>), Semaphore::new(CONCURRENT_PICTURES)));
    let picture = async move |Query(selection): Query<Selection>| {
        let (locate, latest, turns) = &*shared;
        let _turn = turns.acquire().await;
        let observer = {
            let brokers = locate();
            let mut latest = latest.lock();
            *latest = latest
                .take()
                .filter(|observer| observer.brokers == brokers)
                .or_else(|| Observer::new(brokers, &credentials));
            latest.clone()
        };
        let picture = async { observer?.picture(&selection).await }.await;
        picture.map(Json).ok_or((StatusCode::SERVICE_UNAVAILABLE, "no broker answers"))
    };
    let index = [("/".to_owned(), "text/html; charset=utf-8", assets::INDEX)];
    let kinds = [("text/css; charset=utf-8", assets::STYLES), ("text/javascript; charset=utf-8", assets::SCRIPTS)];
    let files = kinds.map(|(kind, files)| files.iter().map(move |(name, text)| (format!("/page/{name}"), kind, *text)));
    let files = files.into_iter().flatten().chain(index);
    files.fold(Router::new().route("/page/picture", get(picture)), |routes, (path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        routes.route(&path, get((headers, text)))
    })
}
