// The timeline at the foot of the page, and the narration of a recorded run at its head.

import { box, make, number, show } from "./dom.js";
import { explained } from "./glossary.js";
import { clock, duration, shortened, toneClass } from "./view-parts.js";

/** Steps that would share one of this many places on the track share a mark. */
const MOST_MARKS = 400;

/** @param {State} state The state that is drawn. @param {Frame[]} frames @param {number} place */
export function showRewindBar(state, frames, place) {
  const { past, isReplaying, recording } = state;
  const isMoving = !past || isReplaying;
  const steps = frames.filter(({ entry }) => entry.kind !== "sample").length;
  const passed = frames.slice(0, place + 1).filter(({ entry }) => entry.kind !== "sample").length;
  const position = `step ${number(passed)} of ${number(steps)}`;
  show("rewind-buttons", [
    button("previous", "← Previous", frames.length === 0 || (past !== null && place === 0), "ArrowLeft"),
    isMoving ? button("pause", "Pause", frames.length === 0) : button("replay", "Replay slowly", false),
    button("next", "Next →", !past || place === frames.length - 1, "ArrowRight"),
  ]);
  show("rewind-marks", marks(frames));
  show("rewind-end", [box("small", position), !recording && button("live", "Back to live", !past)]);
  show("rewind-caption", past ? caption(state, past) : []);
  const slider = document.getElementById("rewind-slider");
  if (!(slider instanceof HTMLInputElement)) return;
  slider.max = `${Math.max(0, frames.length - 1)}`;
  slider.value = `${place}`;
  slider.setAttribute("aria-valuetext", past ? `${clock(past.frame.entry.time)}, ${position}` : "live");
}

/** @param {State} state */
export function recordingPanel({ recording, past }) {
  if (!recording) return [];
  const chapter = past?.chapter;
  const heading = box("hgroup", box("h3", recording.title), chapter && box("h2", chapter.subject));
  return [box("section.story.recorded", heading, box("p", explained(chapter?.change ?? "The cluster starts.")))];
}

/**
 * A button that keeps the focus when it has nothing to do, which a disabled one would not.
 * @param {string} command @param {string} label @param {boolean} isIdle @param {string} [key]
 */
function button(command, label, isIdle, key) {
  return make("button", { "data-rewind": command, "aria-disabled": `${isIdle}`, "aria-keyshortcuts": key }, label);
}

/** The cluster's own steps have a tall mark, and what was done to it a short one. @param {Frame[]} frames */
function marks(frames) {
  /** @type {Map<number, Step>} */
  const steps = new Map();
  frames.forEach(({ entry }, place) => {
    if (entry.kind !== "sample") steps.set(Math.round((MOST_MARKS * place) / Math.max(1, frames.length - 1)), entry);
  });
  return [...steps].map(([place, { kind, tone }]) => {
    const x = `${(100 * place) / MOST_MARKS}%`;
    const isTall = kind === "event" || kind === "takeover";
    return make(`line.${toneClass(tone)}`, { x1: x, x2: x, y1: isTall ? 0 : 5, y2: 10 });
  });
}

/** @param {State} state @param {Past} past */
function caption({ view }, { frame: { entry }, sampleAge, isComplete, absence }) {
  const isReplicas = view.name === "replicas";
  const what =
    entry.kind === "sample"
      ? [box("span.none", "A sample between two steps.")]
      : entry.kind === "chapter"
        ? [box("strong", entry.subject), " begins"]
        : [box("strong", entry.subject), `: ${shortened(entry.change)}`, entry.reason && `, ${entry.reason}`];
  const subject = isReplicas ? "Logs" : "View";
  const age = sampleAge ? `${duration(sampleAge)} earlier` : "about then";
  const sampling = sampleAge === null ? `${subject} not sampled then` : `${subject} as sampled ${age}`;
  return [
    box("time", clock(entry.time)),
    make("p", { "data-kind": entry.kind }, what),
    box(
      "div.accuracy",
      !(isReplicas && absence) && box("small", sampling),
      !isComplete && box("small.bad", "Events are missing here"),
    ),
  ];
}
