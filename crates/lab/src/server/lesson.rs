//! A lesson that the page steps through. It has a cluster of its own, so the user's data is never at stake.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use crate::scenario::{Run, Scenario};
use crate::{Builder, Cluster};

pub(super) struct Lesson {
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Clone, Default, Serialize)]
pub(super) struct Progress {
    title: String,
    state: State,
    /// The chapter's number, starting at 1.
    chapter: usize,
    chapters: usize,
    narration: String,
    steps: Vec<StepProgress>,
    /// The topic to look at.
    topic: Option<String>,
    error: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum State {
    #[default]
    Starting,
    Running,
    Waiting,
    Passed,
    Failed,
}

#[derive(Clone, Serialize)]
struct StepProgress {
    text: String,
    result: Option<String>,
}

#[derive(Default)]
struct Shared {
    progress: Mutex<Progress>,
    cluster: Mutex<Option<Arc<Cluster>>>,
    next: Notify,
}

impl Lesson {
    pub fn start(scenario: Scenario, program: &Path) -> Self {
        let progress =
            Progress { title: scenario.title.clone(), chapters: scenario.chapters.len(), ..Progress::default() };
        let shared = Arc::new(Shared { progress: Mutex::new(progress), ..Shared::default() });
        let own = shared.clone();
        let builder = scenario.builder().program(program);
        let task = tokio::spawn(async move {
            if let Err(error) = own.run(&scenario, builder).await {
                let mut progress = own.progress.lock();
                progress.state = State::Failed;
                progress.error = Some(error);
            }
        });
        Self { shared, _task: AbortOnDropHandle::new(task) }
    }

    pub fn cluster(&self) -> Option<Arc<Cluster>> {
        self.shared.cluster.lock().clone()
    }

    pub fn progress(&self) -> Progress {
        self.shared.progress.lock().clone()
    }

    /// Advances to the next chapter. A second click does not skip one.
    pub fn next(&self) {
        let mut progress = self.shared.progress.lock();
        if progress.state == State::Waiting {
            progress.state = State::Running;
            self.shared.next.notify_one();
        }
    }
}

impl Drop for Lesson {
    fn drop(&mut self) {
        self.cluster().iter().for_each(|cluster| cluster.kill_now());
    }
}

impl Shared {
    async fn run(&self, scenario: &Scenario, builder: Builder) -> Result<(), String> {
        let cluster = Arc::new(builder.start().await.map_err(|error| error.to_string())?);
        *self.cluster.lock() = Some(cluster.clone());
        let mut run = Run::new(&cluster);
        for (number, chapter) in (1..).zip(&scenario.chapters) {
            self.update(|progress| {
                let steps = chapter.steps.iter().map(|step| StepProgress { text: step.text.clone(), result: None });
                progress.state = State::Running;
                progress.chapter = number;
                progress.narration = chapter.narration.clone();
                progress.steps = steps.collect();
            });
            for (index, step) in chapter.steps.iter().enumerate() {
                let result = run.step(step).await.map_err(|error| error.to_string())?;
                self.update(|progress| {
                    progress.steps[index].result = Some(result);
                    progress.topic = step.topic().map(str::to_owned).or(progress.topic.take());
                });
            }
            let is_last = number == scenario.chapters.len();
            self.update(|progress| progress.state = if is_last { State::Passed } else { State::Waiting });
            // After the last one this never ends, and the lesson's clients stay to be looked at.
            self.next.notified().await;
        }
        Ok(())
    }

    fn update(&self, change: impl FnOnce(&mut Progress)) {
        change(&mut self.progress.lock());
    }
}
