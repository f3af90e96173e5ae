// Says what a fault would do, while the pointer or the focus is on its button.

import { box, counted, make, show } from "./dom.js";
import { placeBeside } from "./glossary.js";

/** A pointer that only passes over a button asks nothing. */
const DELAY_MS = 120;
const REFRESH_MS = 1000;
const TIMEOUT_MS = 12000;
const BUTTON = "button[data-fault]:enabled";

const panel = make("div", { id: "what-if", role: "status" });
/** @type {Element | null} */
let watched = null;
let asking = new AbortController();

/** @param {string} fault @param {WhatIf | null} answer */
function content(fault, answer) {
  const heading = box("h2", box("span", "What if: ", box("code", fault)));
  if (!answer?.forecast) return [heading, box("p.reason", answer ? answer.reason : "working it out…")];
  const { partitions, totals, summary, quorum, notes } = answer.forecast;
  const rows = partitions.map(({ topic, partition, leaders, acks_all, could_lose_records, text }) => {
    const isHarmed = could_lose_records || leaders.includes(null) || ["refused", "timed_out"].includes(acks_all);
    return box(`li.${isHarmed ? "bad" : ""}`, box("strong", `${topic}/${partition}`), " ", text);
  });
  const more = totals.affected - partitions.length;
  return [
    heading,
    box("p", box("strong", summary)),
    box("ol", rows, more > 0 && box("li", box("small", `and ${counted(more, "more partition")}, none worse off`))),
    box(`p.${quorum.after ? "" : "bad"}`, quorum.text),
    ...notes.map((note) => box("small", note)),
  ];
}

/** Keeps the forecast up to date until `signal` ends it. @param {Element} button @param {AbortSignal} signal */
async function follow(button, signal) {
  const fault = button.getAttribute("data-fault") ?? "";
  /** @param {WhatIf | null} answer */
  const draw = (answer) => {
    if (signal.aborted) return;
    show("what-if", content(fault, answer));
    placeBeside(panel, button, button.closest("aside"));
  };
  for (let pause = DELAY_MS; ; pause = REFRESH_MS) {
    await new Promise((resolve) => setTimeout(resolve, pause));
    if (signal.aborted) return;
    if (pause === DELAY_MS) draw(null);
    const options = { signal: AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]) };
    const response = fetch(`page/lab/what-if?${new URLSearchParams({ fault })}`, options);
    draw(await response.then((it) => it.json()).catch(() => ({ reason: "the lab does not answer" })));
  }
}

/** @param {EventTarget | null} target */
function watch(target) {
  // To heal is no risk.
  const button = target instanceof Element ? target.closest(`${BUTTON}:not([data-fault^=heal])`) : null;
  if (button === watched) return;
  asking.abort();
  show("what-if", []);
  watched = button;
  asking = new AbortController();
  if (button) follow(button, asking.signal);
}

document.body.append(panel);
document.addEventListener("mouseover", ({ target }) => {
  const isOnButton = target instanceof Element && target.closest(BUTTON);
  watch(isOnButton ? target : document.querySelector(`${BUTTON}:focus-visible`));
});
document.addEventListener("focusin", ({ target }) => watch(target));
document.addEventListener("focusout", () => watch(null));
document.addEventListener("click", () => watch(null));
document.addEventListener("keydown", ({ key }) => key === "Escape" && watch(null));
// A redraw may give the same button another fault, as when Kill becomes Start, or take it away.
new MutationObserver((changes) => {
  const changed = changes.filter(({ attributeName }) => attributeName).map(({ target }) => target);
  const button = changed.find((it) => it === watched || (it instanceof Element && it.matches(":focus-visible")));
  if (button || !watched?.isConnected) watch(null);
  if (button) watch(button);
}).observe(document.body, { subtree: true, childList: true, attributeFilter: ["data-fault", "disabled"] });
