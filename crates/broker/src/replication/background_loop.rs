//! Runs blocking work on one partition after another, so that a file which hangs holds up only its own partition.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use highwater_env::Env;
use tokio::sync::Semaphore;
use tokio::time::timeout;

pub struct BackgroundLoop {
    env: Env,
    patience: Duration,
    threads: Arc<Semaphore>,
}

/// Lets a long step show that it is not stuck.
#[derive(Default)]
pub struct Progress {
    steps: AtomicU64,
    is_abandoned: AtomicBool,
}

impl BackgroundLoop {
    /// One thread works at a time. When it shows no progress for `patience`, another goes on in its place, up to
    /// `threads` in all.
    pub fn new(env: &Env, patience: Duration, threads: usize) -> Self {
        Self { env: env.clone(), patience, threads: Arc::new(Semaphore::new(threads)) }
    }

    /// Repeats `step` until it returns false. A step that was left behind may still be running then.
    pub async fn run(&self, step: impl Fn(&Progress) -> bool + Send + Sync + 'static) {
        let step = Arc::new(step);
        loop {
            let permit = self.threads.clone().acquire_owned().await.expect("nothing closes it");
            let progress = Arc::new(Progress::default());
            let mut job = pin!(self.env.disk_job({
                let step = step.clone();
                let progress = progress.clone();
                move || {
                    let _permit = permit;
                    while !progress.is_abandoned.load(Ordering::Relaxed) && step(&progress) {
                        progress.note();
                    }
                }
            }));
            loop {
                let steps = progress.steps.load(Ordering::Relaxed);
                if timeout(self.patience, &mut job).await.is_ok() {
                    return;
                }
                if progress.steps.load(Ordering::Relaxed) == steps {
                    break progress.is_abandoned.store(true, Ordering::Relaxed);
                }
            }
        }
    }
}

impl Progress {
    pub fn note(&self) {
        self.steps.fetch_add(1, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use parking_lot::Mutex;
    use tokio::runtime::Handle;

    use super::*;
    use crate::replication::testing::soon;

    #[tokio::test]
    async fn the_steps_after_one_that_hangs_are_done() {
        let env = Env::new(highwater_env::os::host(), Handle::current());
        let (_release, released) = mpsc::channel::<()>();
        let released = Mutex::new(released);
        let waiting = Mutex::new(1..=4);
        let (done, finished) = mpsc::channel();
        let step = move |_: &Progress| {
            let Some(number) = waiting.lock().next() else { return false };
            if number == 2 {
                _ = released.lock().recv();
            }
            _ = done.send(number);
            true
        };
        soon(BackgroundLoop::new(&env, Duration::from_millis(200), 4).run(step)).await;
        let mut finished: Vec<_> = finished.iter().take(3).collect();
        finished.sort();
        assert_eq!(finished, [1, 3, 4]);
    }
}
