//! What the page does in the lab, under `/page/lab`. While a lesson runs, it shows and breaks the lesson's own cluster.

use std::sync::Arc;

use axum::extract::rejection::JsonRejection;
use axum::extract::{Query, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use bytes::Bytes;
use highwater_client::TopicPartition;
use highwater_client::producer::Acks;
use highwater_page::Selection;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::{self, Reply};
use super::demo::Demo;
use super::lesson::Lesson;
use crate::checker::read;
use crate::scenario::{LESSONS, Scenario};
use crate::{Cluster, Error};

const SHOWN_RECORDS: i64 = 5;
const SHOWN_BYTES: usize = 120;

pub(super) struct Bench {
    /// The cluster that the server was started for.
    pub home: Arc<Cluster>,
    lesson: Mutex<Option<Lesson>>,
    demo: Mutex<Option<Demo>>,
}

#[derive(Deserialize)]
#[serde(tag = "do", rename_all = "snake_case")]
enum Order {
    StartDemo { acks_all: bool },
    StopDemo,
    StartLesson { name: String },
    NextStep,
    EndLesson,
}

impl Bench {
    pub fn new(cluster: Cluster) -> Self {
        Self { home: Arc::new(cluster), lesson: Mutex::default(), demo: Mutex::default() }
    }

    pub fn routes(self: &Arc<Self>) -> Router {
        let lessons = LESSONS.iter().map(|&(name, text)| (name, Scenario::parse(text).map(|it| it.title).ok()));
        Router::new()
            .route("/page/lab", get(describe).post(obey))
            .route("/page/lab/lessons", get(Json(lessons.collect::<Vec<_>>())))
            .route("/page/lab/records", get(records))
            .route(
                "/page/lab/faults",
                post(async |State(it): State<Arc<Self>>, body| api::apply(it.shown(), body).await),
            )
            .with_state(self.clone())
    }

    pub fn shown(&self) -> Arc<Cluster> {
        self.lesson.lock().as_ref().and_then(Lesson::cluster).unwrap_or_else(|| self.home.clone())
    }

    pub fn clear(&self) {
        (*self.lesson.lock(), *self.demo.lock()) = (None, None);
    }
}

async fn describe(State(bench): State<Arc<Bench>>) -> Json<Value> {
    let cluster = api::describe(&bench.shown());
    let (lesson, demo) =
        (bench.lesson.lock().as_ref().map(Lesson::progress), bench.demo.lock().as_ref().map(Demo::progress));
    Json(json!({ "cluster": cluster, "lesson": lesson, "demo": demo }))
}

async fn obey(State(bench): State<Arc<Bench>>, order: Result<Json<Order>, JsonRejection>) -> Reply {
    match order?.0 {
        Order::StartDemo { acks_all } => {
            *bench.demo.lock() = Some(Demo::start(bench.home.clone(), if acks_all { Acks::All } else { Acks::Leader }));
        }
        Order::StopDemo => bench.demo.lock().iter().for_each(Demo::stop),
        Order::StartLesson { name } => {
            let text = LESSONS.iter().find(|(known, _)| *known == name).map(|(_, text)| text);
            let scenario = text.and_then(|text| Scenario::parse(text).ok());
            let scenario = scenario.ok_or_else(|| Error::Invalid(format!("there is no lesson {name:?}")))?;
            *bench.lesson.lock() = Some(Lesson::start(scenario, bench.home.nodes()[0].program()));
        }
        Order::NextStep => bench.lesson.lock().iter().for_each(Lesson::next),
        Order::EndLesson => *bench.lesson.lock() = None,
    }
    Ok(Json(json!({})))
}

/// A partition's last committed records. Only the lab shows these, since a node's page asks for no login.
async fn records(State(bench): State<Arc<Bench>>, Query(selection): Query<Selection>) -> Reply {
    let (cluster, mut found) = (bench.shown(), Vec::new());
    if let Some(evidence) = cluster.evidence(&TopicPartition::new(selection.topic, selection.index)).await? {
        let end = evidence.explain().high_watermark.unwrap_or_default().0;
        let text = |bytes: Bytes| String::from_utf8_lossy(&bytes[..bytes.len().min(SHOWN_BYTES)]).into_owned();
        read(&cluster, &evidence, end - SHOWN_RECORDS, |record| {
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
