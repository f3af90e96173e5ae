// Puts the timeline's entries in order, and finds those that lead up to a frame.

import { countWhile, isAbout, partitionKey, sequenceBefore } from "./timeline.js";
import { viewKey } from "./views.js";

/** @param {Timeline} timeline @param {Entry} entry @returns {Frame} */
export function frameOf(timeline, entry) {
  const sequence = entry.sequence ?? sequenceBefore(timeline, entry.time);
  if (entry.kind === "event") return { entry, order: [sequence, 0, 0] };
  return { entry, order: [sequence, entry.time, entry.kind === "sample" ? 0 : entry.arrival] };
}

/** @param {Frame} one @param {Frame} other */
export function compare({ order: one }, { order: other }) {
  return one[0] - other[0] || one[1] - other[1] || one[2] - other[2];
}

/** Returns the steps and the samples that concern what is in view, in order. @param {State} state */
export function framesOf(state) {
  const { timeline, allEvents } = state;
  const shown = shownPartition(state);
  const steps = [...timeline.events, ...timeline.notes.values()];
  const wanted = steps.filter((step) => allEvents || !step.partition || isAbout(step, shown));
  const keys = ["cluster", "lab", partitionKey(shown), viewKey(state, shown)];
  const samples = keys.flatMap((key) => timeline.samplesByKey.get(key ?? "") ?? []);
  const frames = [...wanted, ...samples].map((entry) => frameOf(timeline, entry)).sort(compare);
  // Samples that were taken together are one frame.
  return frames.filter((frame, place) => place + 1 === frames.length || compare(frame, frames[place + 1]) !== 0);
}

/**
 * Returns the place of the frame at which the page stands. That is the last one while it is live.
 * @param {State} state @param {Frame[]} frames
 */
export function placeOf({ timeline, cursor }, frames) {
  if (!cursor) return frames.length - 1;
  const at = frameOf(timeline, cursor);
  return Math.max(0, countWhile(frames, (frame) => compare(frame, at) <= 0) - 1);
}

/** The live server picks another partition if the selected one does not exist. @param {State} state */
export function shownPartition({ picture, selection }) {
  const shown = picture?.partition?.explanation;
  return { topic: shown?.topic ?? selection.topic, index: shown?.partition ?? selection.index };
}

/**
 * Returns a subject's last sample up to a frame, and its first one after that.
 * @param {Timeline} timeline @param {string} key @param {Frame} at
 * @returns {[earlier: Sample | undefined, later: Sample | undefined]}
 */
export function samplesAround(timeline, key, at) {
  const samples = timeline.samplesByKey.get(key) ?? [];
  const count = countWhile(samples, (sample) => compare(frameOf(timeline, sample), at) <= 0);
  return [samples[count - 1], samples[count]];
}

/** Returns the events after `from`, up to and with `to`. @param {Timeline} timeline @param {[number, number]} range */
export function eventsIn({ events }, [from, to]) {
  const [start, end] = [from, to].map((limit) => countWhile(events, ({ sequence }) => sequence <= limit));
  return events.slice(start, end);
}

/**
 * Returns the steps up to a frame that pass a test, in order.
 * @param {Timeline} timeline @param {Frame} at @param {(step: Step) => unknown} test
 */
export function stepsUpTo(timeline, at, test) {
  const steps = [...timeline.events, ...timeline.notes.values()].filter(test);
  const frames = steps.map((step) => ({ ...frameOf(timeline, step), step }));
  return frames.filter((frame) => compare(frame, at) <= 0).sort(compare).map(({ step }) => step);
}
