//! The `--record` option: samples a cluster while a command runs, and writes the page with that data to a file.

use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use highwater_page::{Brokers, Note, NoteKind, Outcome, Recorder, Records, Tone};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::Cluster;
use crate::cluster::WeakCluster;
use crate::description::{brokers, describe, fault_notes};

const LOG_INTERVAL: Duration = Duration::from_millis(200);
const VIEW_INTERVAL: Duration = Duration::from_secs(1);
/// A run waits at most this long for a sample, so that a broker that hangs does not change its course.
const SAMPLE_TIMEOUT: Duration = Duration::from_millis(250);

/// The recording of a run. The default one records nothing. Clones share their contents.
#[derive(Clone, Default)]
pub struct Recording(Option<Arc<Active>>);

struct Active {
    path: PathBuf,
    file: File,
    records: Records,
    recorder: Arc<Recorder>,
    watched: OnceLock<(Sampler, AbortOnDropHandle<()>)>,
}

/// It does not keep the cluster running, and does nothing once that is gone.
#[derive(Clone)]
struct Sampler {
    cluster: WeakCluster,
    recorder: Arc<Recorder>,
}

impl Recording {
    /// Creates the file at once, so that a bad path fails before the run, and no earlier recording stays behind.
    pub fn create(path: &Path, records: Records) -> io::Result<Self> {
        if !path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("html")) {
            let problem = "its name must end in .html, so that no other kind of file is overwritten";
            return Err(unwritable(path, &io::Error::other(problem)));
        }
        let file = File::create(path).map_err(|error| unwritable(path, &error))?;
        let recorder = Arc::new(Recorder::new(records));
        Ok(Self(Some(Arc::new(Active { path: path.to_owned(), file, records, recorder, watched: OnceLock::new() }))))
    }

    /// Starts to sample the cluster in the background. A recording is of one cluster, so only the first call counts.
    pub async fn watch(&self, cluster: &Cluster) {
        let Some(active) = &self.0 else { return };
        active.watched.get_or_init(|| {
            let sampler = Sampler { cluster: cluster.downgrade(), recorder: active.recorder.clone() };
            (sampler.clone(), AbortOnDropHandle::new(tokio::spawn(sampler.run())))
        });
        self.sample().await;
    }

    /// Takes a sample now, for a moment that must not fall between two others.
    pub async fn sample(&self) {
        let Some((sampler, _)) = self.0.as_ref().and_then(|active| active.watched.get()) else { return };
        let sampling = async {
            sampler.sample_logs().await;
            sampler.sample_views().await;
        };
        let _ = timeout(SAMPLE_TIMEOUT, sampling).await;
    }

    /// Begins a part of the run. The page turns to the topic and the view, if they are given.
    pub fn begin_chapter(&self, subject: &str, text: &str, topic: Option<&str>, view: Option<Value>) {
        let kind = NoteKind::Chapter;
        self.add(Note { kind, topic: topic.map(str::to_owned), view, ..note(subject, text) });
    }

    /// Writes the file. It needs no cluster, so it also serves after a failure or an interruption.
    pub fn finish(&self, title: &str, outcome: &str, tone: Tone) -> io::Result<()> {
        let Some(active) = &self.0 else { return Ok(()) };
        let html = active.recorder.to_html(title, &Outcome { text: outcome.to_owned(), tone });
        (&active.file).write_all(html.as_bytes()).map_err(|error| unwritable(&active.path, &error))
    }

    /// The note must hold no keys or values, unless the recording [has contents](Self::has_contents).
    pub(crate) fn add(&self, note: Note) {
        if let Some(active) = &self.0 {
            active.recorder.add_note(note);
        }
    }

    pub(crate) fn has_contents(&self) -> bool {
        self.0.as_ref().is_some_and(|active| active.records == Records::Shown)
    }
}

/// Returns a note of something that happens now.
pub(crate) fn note(subject: &str, text: &str) -> Note {
    Note { time: SystemTime::now().into(), subject: subject.to_owned(), text: text.to_owned(), ..Note::default() }
}

impl Sampler {
    async fn run(self) {
        let logs = async {
            loop {
                sleep(LOG_INTERVAL).await;
                self.sample_logs().await;
            }
        };
        let views = async {
            loop {
                sleep(VIEW_INTERVAL).await;
                self.sample_views().await;
            }
        };
        tokio::join!(logs, views);
    }

    async fn sample_logs(&self) {
        if let Some(cluster) = self.cluster.upgrade() {
            let lab = json!({ "cluster": describe(&cluster), "faults": cluster.faults() });
            self.recorder.sample_lab(&lab, fault_notes(&cluster, usize::MAX));
        }
        if let Some(brokers) = self.brokers() {
            self.recorder.sample_logs(brokers).await;
        }
    }

    async fn sample_views(&self) {
        if let Some(brokers) = self.brokers() {
            self.recorder.sample_views(brokers).await;
        }
    }

    fn brokers(&self) -> Option<Brokers> {
        self.cluster.upgrade().as_ref().map(brokers)
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Recording").field(&self.0.as_ref().map(|active| &active.path)).finish()
    }
}

fn unwritable(path: &Path, error: &io::Error) -> io::Error {
    io::Error::other(format!("cannot write the recording {}: {error}; give --record another path", path.display()))
}
