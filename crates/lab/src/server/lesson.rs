//! A lesson that the page steps through. It has a cluster of its own, so the user's data is never at stake.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use crate::scenario::{Chapter, Run, Scenario, View};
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
    /// The names of the terms that are new in this chapter.
    terms: Vec<&'static str>,
    question: Option<Prediction>,
    view: Option<View>,
    theory: Option<String>,
    next_lesson: Option<&'static str>,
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
struct Prediction {
    text: String,
    choices: Vec<String>,
    chosen: Option<usize>,
    /// This is kept back until the steps have shown it.
    right: Option<usize>,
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
        let progress = Progress {
            title: scenario.title.clone(),
            chapters: scenario.chapters.len(),
            theory: scenario.theory.clone(),
            next_lesson: scenario.next_lesson,
            ..Progress::default()
        };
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

    /// Answers the question that the lesson waits at, if it does and has such a choice, and goes on to the steps.
    pub fn predict(&self, choice: usize) {
        let Progress { state, question, .. } = &mut *self.shared.progress.lock();
        let open = question.as_mut().filter(|it| *state == State::Waiting && it.right.is_none());
        if let Some(question) = open.filter(|it| choice < it.choices.len()) {
            question.chosen = Some(choice);
            *state = State::Running;
            self.shared.next.notify_one();
        }
    }

    /// Advances past a question, or to the next chapter. A second click does not skip one.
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

impl Progress {
    /// The steps are left out, because their expectations would give the answer away.
    fn begin(&mut self, number: usize, chapter: &Chapter) {
        self.state = if chapter.question.is_some() { State::Waiting } else { State::Running };
        self.chapter = number;
        self.narration = chapter.narration.clone();
        self.terms = chapter.new_terms.iter().map(|term| term.name()).collect();
        self.view = chapter.view.clone().or(self.view.take());
        self.steps.clear();
        self.question = chapter.question.as_ref().map(|question| Prediction {
            text: question.text.clone(),
            choices: question.choices.clone(),
            chosen: None,
            right: None,
        });
    }
}

impl Shared {
    async fn run(&self, scenario: &Scenario, builder: Builder) -> Result<(), String> {
        let cluster = Arc::new(builder.start().await.map_err(|error| error.to_string())?);
        *self.cluster.lock() = Some(cluster.clone());
        let mut run = Run::new(&cluster);
        for (number, chapter) in (1..).zip(&scenario.chapters) {
            self.update(|progress| progress.begin(number, chapter));
            if chapter.question.is_some() {
                self.next.notified().await;
            }
            let steps = chapter.steps.iter().map(|step| StepProgress { text: step.text.clone(), result: None });
            self.update(|progress| progress.steps = steps.collect());
            for (index, step) in chapter.steps.iter().enumerate() {
                let result = run.step(step).await.map_err(|error| error.to_string())?;
                self.update(|progress| {
                    progress.steps[index].result = Some(result);
                    progress.topic = step.topic().map(str::to_owned).or(progress.topic.take());
                });
            }
            let is_last = number == scenario.chapters.len();
            self.update(|progress| {
                progress.state = if is_last { State::Passed } else { State::Waiting };
                if let (Some(shown), Some(question)) = (&mut progress.question, &chapter.question) {
                    shown.right = Some(question.right);
                }
            });
            // After the last one this never ends, and the lesson's clients stay to be looked at.
            self.next.notified().await;
        }
        Ok(())
    }

    fn update(&self, change: impl FnOnce(&mut Progress)) {
        change(&mut self.progress.lock());
    }
}
