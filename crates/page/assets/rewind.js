// Moves the page along its timeline: pause, step, replay, and back to live.

import { frameOf, framesOf, placeOf, stepsUpTo } from "./frames.js";

/** A replay stays this long at each step, however short that really was. */
const STEP_MS = 1500;
/** It goes from one sample to the next at half speed, but never waits for longer than this. */
const SLOWDOWN = 2;
const LONGEST_WAIT_MS = 500;

export class Rewind {
  #state;
  #onMove;
  #timer = 0;

  /**
   * @param {State} state
   * @param {(topic?: string | null, view?: ViewChoice | null) => void} onMove This is called after each move, with the
   *   topic and the view that a recorded run has turned to since the last.
   */
  constructor(state, onMove) {
    this.#state = state;
    this.#onMove = onMove;
  }

  /** @param {string} command The `data-rewind` of a button. */
  run(command) {
    const frames = framesOf(this.#state);
    const place = placeOf(this.#state, frames);
    const isStep = (/** @type {Frame} */ { entry }) => entry.kind !== "sample";
    if (command === "live") this.#moveTo(null);
    else if (frames.length === 0 || (command === "next" && !this.#state.cursor)) return;
    else if (command === "pause") this.#moveTo(frames[place].entry);
    else if (command === "replay") this.#replayFrom(frames, place + 1 < frames.length ? place + 1 : 0);
    else if (command === "next") this.#moveTo((frames.slice(place + 1).find(isStep) ?? frames.at(-1))?.entry ?? null);
    else if (command === "previous") {
      const earlier = frames.slice(0, this.#state.cursor ? place : undefined);
      this.#moveTo((earlier.findLast(isStep) ?? frames[0]).entry);
    }
  }

  /** @param {number} place */
  seek(place) {
    const frame = framesOf(this.#state)[place];
    if (frame) this.#moveTo(frame.entry);
  }

  /** Goes to where a recorded run begins, which is after its cluster has started. */
  begin() {
    const frames = framesOf(this.#state);
    this.seek(Math.max(0, frames.findIndex(({ entry }) => entry.kind === "chapter")));
  }

  /** @param {Frame[]} frames @param {number} place */
  #replayFrom(frames, place) {
    const [{ entry }, next] = [frames[place], frames.at(place + 1)];
    this.#moveTo(entry);
    if (!next) return;
    const gap = Math.min(SLOWDOWN * (next.entry.time - entry.time), LONGEST_WAIT_MS);
    const goOn = () => {
      const now = framesOf(this.#state);
      this.#replayFrom(now, Math.min(placeOf(this.#state, now) + 1, now.length - 1));
    };
    this.#state.isReplaying = true;
    this.#timer = window.setTimeout(goOn, entry.kind === "sample" ? gap : STEP_MS);
  }

  /** @param {Entry | null} cursor */
  #moveTo(cursor) {
    clearTimeout(this.#timer);
    const before = this.#followed();
    Object.assign(this.#state, { cursor, isReplaying: false });
    const { topic, view } = this.#followed();
    this.#onMove(topic === before.topic ? null : topic, view === before.view ? null : view);
  }

  #followed() {
    const { timeline, cursor } = this.#state;
    const steps = cursor ? stepsUpTo(timeline, frameOf(timeline, cursor), (step) => step.topic || step.view) : [];
    return { topic: steps.findLast((step) => step.topic)?.topic, view: steps.findLast((step) => step.view)?.view };
  }
}
