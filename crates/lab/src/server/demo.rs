//! The page's demo: a slow checked producer and a consumer, on the topic `demo`.

use std::sync::Arc;
use std::time::Duration;

use highwater_client::producer::Acks;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::client_relay::LAB_CLIENT_ID;
use crate::scenario::{Member, MemberOptions};
use crate::{Cluster, Error, Verdict};

const TOPIC: &str = "demo";
const GROUP: &str = "demo-readers";
/// The rate is slow enough to follow on the page.
const RATE: u32 = 5;
/// The checker remembers every write, so a demo that is left running must end by itself.
const LONGEST: Duration = Duration::from_secs(4 * 3600);

pub(super) struct Demo {
    progress: Arc<Mutex<Progress>>,
    stop: CancellationToken,
    _task: AbortOnDropHandle<()>,
}

#[derive(Clone, Serialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub(super) enum Progress {
    Writing,
    Checking,
    Done { clean: bool, report: String },
}

impl Demo {
    pub fn start(cluster: Arc<Cluster>, acks: Acks) -> Self {
        let progress = Arc::new(Mutex::new(Progress::Writing));
        let stop = CancellationToken::new();
        let told = progress.clone();
        let stopped = stop.clone();
        let task = tokio::spawn(async move {
            let (clean, report) = match run(&cluster, acks, &stopped).await {
                Ok(verdict) => (verdict.is_clean(), verdict.to_string()),
                Err(error) => (false, error.to_string()),
            };
            *told.lock() = Progress::Done { clean, report };
        });
        Self { progress, stop, _task: AbortOnDropHandle::new(task) }
    }

    pub fn stop(&self) {
        self.stop.cancel();
    }

    pub fn progress(&self) -> Progress {
        match self.progress.lock().clone() {
            Progress::Writing if self.stop.is_cancelled() => Progress::Checking,
            progress => progress,
        }
    }
}

async fn run(cluster: &Cluster, acks: Acks, stop: &CancellationToken) -> Result<Verdict, Error> {
    let checker = cluster.checker(TOPIC).acks(acks).rate(RATE).start().await?;
    let reader = Member::join(
        &cluster.bootstrap_servers(),
        GROUP,
        &format!("{LAB_CLIENT_ID}-demo"),
        TOPIC,
        &MemberOptions::default(),
    )?;
    let _ = timeout(LONGEST, stop.cancelled()).await;
    tokio::join!(checker.finish(), reader.leave()).0
}
