//! Retention: computes and advances the log start offset.

use highwater_metadata::{Offset, Timestamp};

use super::{Log, before};
use crate::segment::Segment;

impl Log {
    /// Returns the log start offset that `retention.ms` and `retention.bytes` call for. That is the end of the last
    /// whole segment that may be deleted.
    pub fn retention_start(&self, now: Timestamp, high_watermark: Offset) -> Offset {
        let settings = &self.settings;
        let mut start = self.start;
        if !settings.delete {
            return start;
        }
        let mut excess = settings.retention_bytes.and_then(|limit| self.size().checked_sub(limit));
        for Segment { summary, damage, .. } in self.segments.allocated() {
            excess = excess.and_then(|excess| excess.checked_sub(summary.size));
            // Damage may hide the newest records, which a repair or a disk that reads again brings back.
            let newest = if damage.is_empty() { summary.newest() } else { summary.newest().max(summary.last_write.0) };
            let old = settings.retention.is_some_and(|retention| newest < before(now, retention));
            if summary.next > high_watermark || !(old || excess.is_some()) {
                break;
            }
            start = start.max(summary.next);
        }
        start
    }

    /// Raises the log start offset, at most to the log end. This does no I/O: the next flush makes it durable, and
    /// deletes the segments that lie wholly below it.
    pub fn advance_start(&mut self, start: Offset) {
        let start = start.min(self.end());
        if start <= self.start {
            return;
        }
        self.start = start;
        if start == self.end() {
            self.roll();
        }
        let expired = self.segment_at(start);
        self.durability.expired.extend(self.segments.drain(..expired));
        self.epochs.forget_before(self.base());
        self.cleaned.tombstones.retain(|&(below, _)| below > start);
        self.durability.note_change();
    }
}
