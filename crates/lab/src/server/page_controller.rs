//! The page's lab actions, under `/page/lab`. While a lesson runs, they apply to the lesson's own cluster.

use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::rejection::JsonRejection;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use bytes::Bytes;
use highwater_client::TopicPartition;
use highwater_client::producer::Acks;
use highwater_metadata::Timestamp;
use highwater_metadata::query::what_if::WhatIfQuery;
use highwater_page::Selection;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::{self, ApiError, Reply};
use super::demo::Demo;
use super::lesson::Lesson;
use crate::checker::{View, read};
use crate::fault::what_if_query;
use crate::scenario::{LESSONS, Scenario, UNITS, theory};
use crate::{Cluster, Error, description};

const SHOWN_RECORDS: i64 = 5;
const SHOWN_BYTES: usize = 120;
const FORECAST_PARTITIONS: usize = 5;
/// The timeline collects the past faults from one answer to the next.
const LISTED_PAST_FAULTS: usize = 32;

pub(super) struct PageController {
    /// The cluster that the server was started for.
    pub main_cluster: Arc<Cluster>,
    lesson: Mutex<Option<Lesson>>,
    demo: Mutex<Option<Demo>>,
}

#[derive(Deserialize)]
#[serde(tag = "do", rename_all = "snake_case")]
enum Command {
    StartDemo { acks_all: bool },
    StopDemo,
    StartLesson { name: String },
    NextStep,
    Predict { choice: usize },
    EndLesson,
    EndFault { fault: String },
}

#[derive(Deserialize)]
struct TheoryRequest {
    link: String,
}

#[derive(Deserialize)]
struct WhatIfRequest {
    fault: String,
}

impl PageController {
    pub fn new(cluster: Cluster) -> Self {
        Self { main_cluster: Arc::new(cluster), lesson: Mutex::default(), demo: Mutex::default() }
    }

    pub fn routes(self: &Arc<Self>) -> Router {
        let units = UNITS.iter().flat_map(|(unit, names)| names.iter().map(move |_| *unit));
        let title = |text| Scenario::parse(text).map(|it| it.title).ok();
        let lessons = LESSONS.iter().zip(units).map(|(&(name, text), unit)| (name, title(text), unit));
        Router::new()
            .route("/page/lab", get(describe).post(execute))
            .route("/page/lab/lessons", get(Json(lessons.collect::<Vec<_>>())))
            .route("/page/lab/theory", get(read_theory))
            .route("/page/lab/what-if", get(what_if))
            .route("/page/lab/records", get(records))
            .route(
                "/page/lab/faults",
                post(async |State(it): State<Arc<Self>>, body| api::apply(it.shown(), body).await),
            )
            .with_state(self.clone())
    }

    pub fn shown(&self) -> Arc<Cluster> {
        self.lesson.lock().as_ref().and_then(Lesson::cluster).unwrap_or_else(|| self.main_cluster.clone())
    }

    pub fn clear(&self) {
        (*self.lesson.lock(), *self.demo.lock()) = (None, None);
    }
}

async fn describe(State(page_controller): State<Arc<PageController>>) -> Json<Value> {
    let shown = page_controller.shown();
    let cluster = description::describe(&shown);
    let (lesson, demo) = (
        page_controller.lesson.lock().as_ref().map(Lesson::progress),
        page_controller.demo.lock().as_ref().map(Demo::progress),
    );
    Json(json!({
        "time": Timestamp::from(SystemTime::now()), "cluster": cluster, "faults": shown.faults(),
        "past_faults": description::fault_notes(&shown, LISTED_PAST_FAULTS), "lesson": lesson, "demo": demo,
    }))
}

async fn execute(
    State(page_controller): State<Arc<PageController>>,
    command: Result<Json<Command>, JsonRejection>,
) -> Reply {
    match command?.0 {
        Command::StartDemo { acks_all } => {
            *page_controller.demo.lock() = Some(Demo::start(
                page_controller.main_cluster.clone(),
                if acks_all { Acks::All } else { Acks::Leader },
            ));
        }
        Command::StopDemo => page_controller.demo.lock().iter().for_each(Demo::stop),
        Command::StartLesson { name } => {
            let scenario = Scenario::lesson(&name);
            let scenario = scenario.ok_or_else(|| Error::Invalid(format!("there is no lesson {name:?}")))?;
            *page_controller.lesson.lock() =
                Some(Lesson::start(scenario, page_controller.main_cluster.nodes()[0].program()));
        }
        Command::NextStep => page_controller.lesson.lock().iter().for_each(Lesson::next),
        Command::Predict { choice } => page_controller.lesson.lock().iter().for_each(|lesson| lesson.predict(choice)),
        Command::EndLesson => *page_controller.lesson.lock() = None,
        Command::EndFault { fault } => {
            return Ok(Json(json!({ "message": page_controller.shown().end_fault(&fault).await? })));
        }
    }
    Ok(Json(json!({})))
}

async fn read_theory(Query(TheoryRequest { link }): Query<TheoryRequest>) -> Result<&'static str, ApiError> {
    theory(&link).ok_or_else(|| ApiError(StatusCode::NOT_FOUND, format!("the manual has no section {link:?}")))
}

/// A fault that cannot be foretold is no failure of the request, and the page shows the reason in the forecast's place.
async fn what_if(
    State(page_controller): State<Arc<PageController>>,
    Query(request): Query<WhatIfRequest>,
) -> Json<Value> {
    let forecast = async {
        let query = WhatIfQuery { limit: FORECAST_PARTITIONS, ..what_if_query(&request.fault)? };
        page_controller.shown().what_if(query).await.map_err(|error| error.to_string())
    };
    Json(forecast.await.map_or_else(|reason: String| json!({ "reason": reason }), |it| json!({ "forecast": it })))
}

/// Returns a partition's last committed records. Only the lab shows these, since a node's page asks for no login.
async fn records(State(page_controller): State<Arc<PageController>>, Query(selection): Query<Selection>) -> Reply {
    let cluster = page_controller.shown();
    let mut found = Vec::new();
    if let Some(evidence) = cluster.evidence(&TopicPartition::new(selection.topic, selection.index)).await? {
        let end = evidence.explain().high_watermark.unwrap_or_default().0;
        let text = |bytes: Bytes| String::from_utf8_lossy(&bytes[..bytes.len().min(SHOWN_BYTES)]).into_owned();
        read(&cluster, &evidence, end - SHOWN_RECORDS, View::Log, |record| {
            if record.offset < end {
                found.push(
                    json!({ "offset": record.offset, "key": record.key.map(text), "value": record.value.map(text) }),
                );
            }
        })
        .await;
    }
    Ok(Json(found.into()))
}
