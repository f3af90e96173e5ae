//! Keeps a future that seldom ends from being polled each time that a busy task runs.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

/// Polls its future only after that future has woken the task. A task polls all that it waits for whenever one of them
/// wakes it, and to poll a `Notify`, a watch channel or a cancellation token takes a lock.
pub struct WhenWoken<F> {
    future: Pin<Box<F>>,
    signal: Option<Arc<Signal>>,
}

struct Signal {
    task: Waker,
    is_woken: AtomicBool,
}

impl<F: Future> WhenWoken<F> {
    pub fn new(future: F) -> Self {
        Self { future: Box::pin(future), signal: None }
    }
}

impl<F: Future> Future for WhenWoken<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<F::Output> {
        let Self { future, signal } = self.get_mut();
        let signal = match signal {
            Some(signal) if signal.task.will_wake(task.waker()) => signal,
            _ => signal.insert(Arc::new(Signal { task: task.waker().clone(), is_woken: true.into() })),
        };
        if !signal.is_woken.swap(false, Ordering::Acquire) {
            return Poll::Pending;
        }
        future.as_mut().poll(&mut Context::from_waker(&signal.clone().into()))
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Release);
        self.task.wake_by_ref();
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::sync::atomic::AtomicUsize;

    use futures_util::FutureExt;
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn a_future_is_polled_when_it_wakes_or_its_task_changes_and_not_otherwise() {
        let (sender, mut receiver) = oneshot::channel();
        let polls = AtomicUsize::new(0);
        let mut received = WhenWoken::new(poll_fn(|task| {
            polls.fetch_add(1, Ordering::Relaxed);
            receiver.poll_unpin(task)
        }));
        assert!((&mut received).now_or_never().is_none());

        tokio::spawn(async move {
            for _ in 0..10 {
                tokio::task::yield_now().await;
            }
            sender.send(7).unwrap();
        });
        let busy = poll_fn(|task| {
            task.waker().wake_by_ref();
            received.poll_unpin(task)
        });
        assert_eq!(busy.await, Ok(7));
        assert_eq!(polls.load(Ordering::Relaxed), 3);
    }
}
