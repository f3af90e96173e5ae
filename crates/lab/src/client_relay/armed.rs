//! The request faults that are in force: which of them gets a request, and how often each has fired.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::error_response::error_response;
use super::exchange::{CHECKER_CLIENT_ID, is_lab_client};
use super::request::Request;
use super::rule::{Action, RequestRule};
use super::topics::MetadataCache;

/// How many faults that have ended are kept, so that a user can still ask whether they fired.
const KEPT_ENDED: usize = 100;

/// A request fault that has been put in force. Dropping this leaves it so. It displays as `highwater fault` spells it.
#[derive(Clone, Debug)]
pub struct ArmedFault(Arc<Armed>);

/// The faults, in the order in which they were armed.
#[derive(Debug, Default)]
pub(crate) struct ArmedFaults {
    faults: Mutex<Vec<ArmedFault>>,
    hits_checker: AtomicBool,
    armed_count: AtomicU64,
}

/// One of a fault's count, taken by a request. If it is dropped before it has fired, the fault gets it back.
#[derive(Debug)]
pub(super) struct Claim {
    pub fault: ArmedFault,
    /// The response frame that `fail` answers with.
    pub injected: Option<Bytes>,
    has_fired: bool,
}

#[derive(Debug)]
struct Armed {
    id: u64,
    rule: RequestRule,
    text: Arc<str>,
    progress: watch::Sender<Progress>,
}

#[derive(Debug, Default)]
struct Progress {
    skipped: u64,
    /// The claims that have fired, and those that still may.
    claimed: u64,
    open_claims: u64,
    fired: u64,
    first_fired_at: Option<Instant>,
    is_disarmed: bool,
    error: Option<String>,
}

impl ArmedFault {
    /// Returns how many requests it has hit.
    pub fn times_fired(&self) -> u64 {
        self.0.progress.borrow().fired
    }

    /// Returns when it first fired.
    pub fn fired_at(&self) -> Option<Instant> {
        self.0.progress.borrow().first_fired_at
    }

    /// Returns why the fault that `on` was to fire could not be applied, the last time that this happened.
    pub fn error(&self) -> Option<String> {
        self.0.progress.borrow().error.clone()
    }

    /// Waits until it first fires. Returns false if it is disarmed before that.
    pub async fn fired(&self) -> bool {
        self.wait_for(|progress| progress.fired > 0 || progress.is_disarmed).await;
        self.times_fired() > 0
    }

    /// Waits until it is used up or disarmed, and its delays and callbacks have ended.
    pub async fn finished(&self) {
        self.wait_for(|progress| progress.open_claims == 0 && !self.takes_more(progress)).await;
    }

    /// Ends it, and lets go of the requests and answers that it delays.
    pub fn disarm(&self) {
        self.0.progress.send_modify(|progress| progress.is_disarmed = true);
    }

    /// Returns the number that tells it from other request faults with the same text.
    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    pub(crate) fn rule(&self) -> &RequestRule {
        &self.0.rule
    }

    pub(crate) fn is_in_force(&self) -> bool {
        let progress = self.0.progress.borrow();
        self.takes_more(&progress) || (progress.open_claims > 0 && !progress.is_disarmed)
    }

    pub(super) fn text(&self) -> Arc<str> {
        self.0.text.clone()
    }

    pub(super) fn is_disarmed(&self) -> bool {
        self.0.progress.borrow().is_disarmed
    }

    pub(super) async fn disarmed(&self) {
        self.wait_for(|progress| progress.is_disarmed).await;
    }

    pub(super) fn set_error(&self, error: String) {
        self.0.progress.send_modify(|progress| progress.error = Some(error));
    }

    fn takes_more(&self, progress: &Progress) -> bool {
        !progress.is_disarmed && self.rule().filter.count.is_none_or(|count| progress.claimed < count)
    }

    fn matches(&self, request: &Request, is_exempt: bool, metadata: &MetadataCache) -> bool {
        let RequestRule { filter, action } = self.rule();
        filter.api as i16 == request.api_key
            && self.takes_more(&self.0.progress.borrow())
            && filter.client.as_deref().map_or(!is_exempt, |id| id == &*request.client_id)
            && (request.expects_answer || !matches!(action, Action::Delay(_)))
            && filter.topic.as_deref().is_none_or(|topic| metadata.names_topic(request, topic))
    }

    async fn wait_for(&self, condition: impl FnMut(&Progress) -> bool) {
        // This fails only without a sender, and `self` holds that.
        let _ = self.0.progress.subscribe().wait_for(condition).await;
    }
}

impl ArmedFaults {
    pub fn arm(&self, rule: RequestRule) -> ArmedFault {
        let text = rule.to_string().into();
        let id = self.armed_count.fetch_add(1, Ordering::Relaxed) + 1;
        let fault = ArmedFault(Arc::new(Armed { id, rule, text, progress: watch::Sender::default() }));
        let mut faults = self.faults.lock();
        let mut excess = faults.iter().filter(|fault| !fault.is_in_force()).count().saturating_sub(KEPT_ENDED);
        faults.retain(|fault| {
            let is_kept = excess == 0 || fault.is_in_force();
            excess -= usize::from(!is_kept);
            is_kept
        });
        faults.push(fault.clone());
        fault
    }

    /// Lets the faults that name no client hit the checkers too, as they hit a user's program.
    pub fn hit_checker(&self) {
        self.hits_checker.store(true, Ordering::Relaxed);
    }

    /// Returns the faults in force, and the latest that have ended.
    pub fn all(&self) -> Vec<ArmedFault> {
        self.faults.lock().clone()
    }

    /// Gives a request to the oldest fault that wants it. Every fault that still skips requests counts this one.
    pub(super) fn claim(&self, request: &Request, metadata: &MetadataCache) -> Option<Claim> {
        let is_hit_checker = &*request.client_id == CHECKER_CLIENT_ID && self.hits_checker.load(Ordering::Relaxed);
        let is_exempt = is_lab_client(&request.client_id) && !is_hit_checker;
        let mut claim = None;
        for fault in self.faults.lock().iter().filter(|fault| fault.matches(request, is_exempt, metadata)) {
            let injected = match fault.rule().action {
                Action::Fail(error) => match error_response(request, error, metadata) {
                    None => continue,
                    frame => frame,
                },
                _ => None,
            };
            fault.0.progress.send_modify(|progress| {
                if progress.skipped < fault.rule().filter.skip {
                    progress.skipped += 1;
                } else if claim.is_none() {
                    progress.claimed += 1;
                    progress.open_claims += 1;
                    claim = Some(Claim { fault: fault.clone(), injected, has_fired: false });
                }
            });
        }
        claim
    }
}

impl Claim {
    pub fn mark_fired(&mut self, now: Instant) {
        self.has_fired = true;
        self.fault.0.progress.send_modify(|progress| {
            progress.fired += 1;
            progress.first_fired_at.get_or_insert(now);
        });
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.fault.0.progress.send_modify(|progress| {
            progress.open_claims -= 1;
            progress.claimed -= u64::from(!self.has_fired);
        });
    }
}

impl fmt::Display for ArmedFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}
