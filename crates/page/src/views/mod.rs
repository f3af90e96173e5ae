//! The routes under `/page/view/`, one for each view that needs more than the picture. `assets/view-types.d.ts` declares
//! their answers for the scripts.
//!
//! They have connections of their own, so that a slow answer does not hold up the picture.

mod controller;
mod group;
mod log;
mod producer;
mod record;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{Path, Query as Parameters};
use axum::http::StatusCode;
use axum::response::Json;
use axum::routing::get;
use highwater_client::Admin;
use highwater_client::inspect::Inspector;
use highwater_metadata::query::{Answer, Query};
use highwater_metadata::{NodeId, Offset};
use highwater_security::Credentials;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::{Brokers, CLIENT_ID};

const QUERY_TIMEOUT: Duration = Duration::from_millis(1500);
/// This is below the time after which the page gives up.
const VIEW_TIMEOUT: Duration = Duration::from_millis(3500);
/// However many pages are open, the brokers are queried for at most this many views at a time.
const CONCURRENT_VIEWS: usize = 4;

/// Whether a server shows the keys and values of records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Records {
    /// Whoever may open the page may also read every topic.
    Shown,
    /// The brokers are not even asked for them.
    Hidden,
}

/// What a view is to show.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ViewChoice {
    pub topic: String,
    pub index: i32,
    /// The broker to ask first, which the page has seen answer. For one partition, it is the leader if there is one.
    pub broker: NodeId,
    pub offset: Option<Offset>,
    pub group: String,
}

/// Asks one cluster for what the views show.
pub struct ViewSource {
    pub(crate) brokers: Brokers,
    admin: Admin,
    inspector: Inspector,
    records: Records,
}

/// Returns the routes of the views. The arguments are those of [`routes`](crate::routes).
pub fn view_routes(
    credentials: Credentials,
    records: Records,
    locate: impl Fn() -> Brokers + Send + Sync + 'static,
) -> Router {
    let shared = Arc::new((locate, Mutex::new(None::<Arc<ViewSource>>), Semaphore::new(CONCURRENT_VIEWS)));
    let view = async move |Path(name): Path<String>, Parameters(choice): Parameters<ViewChoice>| {
        let (locate, latest, turns) = &*shared;
        let source = {
            let brokers = locate();
            let mut latest = latest.lock();
            latest.take_if(|source| source.brokers != brokers);
            *latest = latest.take().or_else(|| ViewSource::new(brokers, &credentials, records));
            latest.clone()
        };
        let answer = async {
            let _turn = turns.acquire().await;
            source?.view(&name, &choice).await
        };
        let answer = timeout(VIEW_TIMEOUT, answer).await.ok().flatten();
        answer.map(Json).ok_or((StatusCode::SERVICE_UNAVAILABLE, "no broker answers"))
    };
    Router::new().route("/page/view/{name}", get(view))
}

impl ViewSource {
    /// Returns `None` without brokers.
    pub fn new(brokers: Brokers, credentials: &Credentials, records: Records) -> Option<Arc<Self>> {
        let servers = brokers.iter().map(|(_, address)| address.as_str()).collect::<Vec<_>>().join(",");
        let builder = Admin::builder(servers).client_id(CLIENT_ID).credentials(credentials.clone());
        let admin = builder.api_timeout(QUERY_TIMEOUT * 2).request_timeout(QUERY_TIMEOUT).build().ok()?;
        let inspector = Inspector::new(&admin).patience(QUERY_TIMEOUT);
        Some(Arc::new(Self { brokers, admin, inspector, records }))
    }

    /// Returns `None` if there is no such view, or the brokers do not answer.
    pub async fn view(&self, name: &str, choice: &ViewChoice) -> Option<Value> {
        fn json(view: impl Serialize) -> Option<Value> {
            serde_json::to_value(view).ok()
        }
        match name {
            "producer" => producer::view(self, choice).await.and_then(json),
            "log" => log::view(self, choice).await.and_then(json),
            "group" => group::view(self, choice).await.and_then(json),
            "controller" => controller::view(self, choice).await.and_then(json),
            "record" => record::view(self, choice).await.and_then(json),
            _ => None,
        }
    }

    async fn ask(&self, broker: NodeId, query: Query) -> Option<Answer> {
        let (_, address) = self.brokers.iter().find(|(id, _)| *id == broker)?;
        self.inspector.ask_at(broker, address, query).await.ok()
    }
}
