//! Each connection's account with the [`Ledger`].

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::ledger::{Id, Ledger, Verdict, Wish};

/// What a connection may hold without telling the ledger. Most never hold more, and so never wait or take its lock.
const ALLOWANCE: usize = 8 << 10;
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);

pub struct Memory {
    books: Mutex<Books>,
    is_swamped: AtomicBool,
    pressure: Notify,
    next_id: AtomicU64,
}

struct Books {
    ledger: Ledger,
    signals: FxHashMap<Id, Arc<Signals>>,
}

#[derive(Default)]
struct Signals {
    granted: Notify,
    is_waiting: AtomicBool,
    evicted: Notify,
}

/// It is used by one task.
pub struct Account<'a> {
    memory: &'a Memory,
    id: Id,
    signals: Arc<Signals>,
    is_entered: AtomicBool,
}

impl Memory {
    pub fn new(limit: Option<usize>) -> Self {
        let books = Books { ledger: Ledger::new(limit.unwrap_or(usize::MAX)), signals: FxHashMap::default() };
        Self { books: books.into(), is_swamped: false.into(), pressure: Notify::new(), next_id: 0.into() }
    }

    pub fn account(&self) -> Account<'_> {
        let (id, signals) = (self.next_id.fetch_add(1, Ordering::Relaxed), Arc::<Signals>::default());
        self.books.lock().signals.insert(id, signals.clone());
        Account { memory: self, id, signals, is_entered: false.into() }
    }

    /// Closes stalled connections while there is pressure, and sleeps otherwise.
    pub async fn police(&self) {
        loop {
            self.pressure.notified().await;
            self.update(|ledger| ledger.evict(Instant::now()));
            sleep(REVIEW_INTERVAL).await;
        }
    }

    fn update<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let Books { ledger, signals } = &mut *self.books.lock();
        let outcome = change(ledger);
        for (id, verdict) in ledger.verdicts.drain(..) {
            match (signals.get(&id), verdict) {
                (Some(signals), Verdict::Granted) => {
                    signals.is_waiting.store(false, Ordering::Relaxed);
                    signals.granted.notify_one();
                }
                (Some(signals), Verdict::Evicted) => signals.evicted.notify_one(),
                (None, _) => {}
            }
        }
        self.is_swamped.store(ledger.is_swamped(), Ordering::Relaxed);
        if ledger.is_under_pressure() {
            self.pressure.notify_one();
        }
        outcome
    }
}

impl Account<'_> {
    /// Enters what the connection holds now; see [`Ledger::hold`].
    pub fn hold(&self, bytes: usize, stalled_since: Option<Instant>) {
        let counts = bytes > ALLOWANCE;
        if self.is_entered.swap(counts, Ordering::Relaxed) || counts {
            self.memory.update(|ledger| ledger.hold(self.id, if counts { bytes } else { 0 }, stalled_since));
        }
    }

    /// Waits until the connection may hold that much, and returns whether it had to. If it is cancelled, the next
    /// [`hold`](Self::hold) puts the books right.
    pub async fn reserve(&self, wish: Wish) -> bool {
        if wish.total <= ALLOWANCE {
            return false;
        }
        self.is_entered.store(true, Ordering::Relaxed);
        let is_waiting = &self.signals.is_waiting;
        let is_granted = self.memory.update(|ledger| {
            is_waiting.store(true, Ordering::Relaxed);
            ledger.ask(self.id, wish)
        });
        while !is_granted && is_waiting.load(Ordering::Relaxed) {
            self.signals.granted.notified().await;
        }
        !is_granted
    }

    /// Waits for a moment if unread responses have piled up, so that their connections close before more are made.
    pub async fn make_way(&self) {
        let memory = self.memory;
        while memory.is_swamped.load(Ordering::Relaxed) && memory.update(|ledger| ledger.evict(Instant::now())) {
            sleep(Duration::from_millis(1)).await;
        }
    }

    /// Waits until the connection is to be closed for its memory.
    pub async fn evicted(&self) {
        self.signals.evicted.notified().await;
    }
}

impl Drop for Account<'_> {
    fn drop(&mut self) {
        self.hold(0, None);
        self.memory.books.lock().signals.remove(&self.id);
    }
}
