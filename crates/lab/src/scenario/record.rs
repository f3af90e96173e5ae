//! Puts a scenario's narration and steps into a recording.

use highwater_page::{Note, Tone};
use serde_json::json;

use super::{Action, Chapter, Measure, Step};
use crate::recording::{Recording, note};

impl Chapter {
    /// Notes that this chapter begins. `number` counts from 1.
    pub fn record(&self, recording: &Recording, number: usize, count: usize) {
        let view = self.view.as_ref().map(|view| json!(view));
        recording.begin_chapter(&format!("part {number} of {count}"), &self.narration, None, view);
    }
}

impl Step {
    /// Samples what this step has left behind, and notes it. Its result is left out, since that may quote records.
    pub async fn record(&self, recording: &Recording, has_failed: bool) {
        recording.sample().await;
        // The cluster's own history has each fault, at the moment when it began.
        if matches!(self.action, Action::Fault(_)) && !has_failed {
            return;
        }
        let text = if recording.has_contents() { self.text.clone() } else { self.text_without_contents() };
        let (subject, tone) = if has_failed { ("failed step", Tone::Bad) } else { ("step", Tone::Plain) };
        recording.add(Note { tone, topic: self.topic().map(str::to_owned), ..note(subject, &text) });
    }

    /// A step that can name keys or values keeps only its first words.
    fn text_without_contents(&self) -> String {
        let kept = match self.action {
            Action::Produce(_) | Action::Expect(Measure::Records(_), _) => 3,
            Action::Expect(Measure::Consumed, _) => 2,
            _ => return self.text.clone(),
        };
        let mut words = self.text.split_whitespace();
        let start = words.by_ref().take(kept).collect::<Vec<_>>().join(" ");
        if words.next().is_some() { start + " …" } else { start }
    }
}
