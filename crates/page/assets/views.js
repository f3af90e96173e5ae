// The views in the page's centre, and the tabs that choose one.
//
// A view is a pure function of the state: it fetches nothing, keeps nothing and reads no clock. So it draws a past or a
// recorded state as it draws the live one.

import { CONTROLLER } from "./controller.js";
import { make } from "./dom.js";
import { GROUP, shownGroup } from "./group.js";
import { LOG } from "./log.js";
import { PRODUCER } from "./producer.js";
import { RECORD } from "./record.js";
import { emptyView } from "./view-parts.js";

/** @type {Record<string, View>} */
const VIEWS = {
  replicas: { label: "Replicas" },
  producer: PRODUCER,
  log: LOG,
  group: GROUP,
  controller: CONTROLLER,
  record: RECORD,
};

/** @type {ViewChoice} */
export const FIRST_VIEW = { name: "replicas" };

/** @param {string | undefined} name */
export function isView(name) {
  return name !== undefined && Object.hasOwn(VIEWS, name);
}

/**
 * Returns what to ask the server for the chosen view, if it needs more than the picture. The answer belongs in
 * `state.viewData`, under the view's name.
 * @param {State} state
 */
export function viewRequest(state) {
  const parameters = VIEWS[state.view.name].parameters?.(state);
  return parameters ? { name: state.view.name, path: `view/${state.view.name}`, parameters } : null;
}

/**
 * Returns the key under which the timeline has the chosen view's samples, as src/recording/ spells it.
 * @param {State} state @param {PartitionName} shown
 */
export function viewKey(state, { topic, index }) {
  const { name } = state.view;
  if (!VIEWS[name].parameters) return null;
  const subjects = { controller: "", producer: topic, group: shownGroup(state) ?? "" };
  return `${name} ${new Map(Object.entries(subjects)).get(name) ?? `${topic}/${index}`}`;
}

/** @param {State} state */
export function viewTabs({ view }) {
  return Object.entries(VIEWS).map(([name, { label }]) =>
    make("button", { "data-view": JSON.stringify({ name }), "aria-current": name === view.name }, label),
  );
}

/** @param {State} state */
export function viewPanel(state) {
  const { draw } = VIEWS[state.view.name];
  if (draw && state.past?.sampleAge === null) {
    const hint = state.recording ? "" : "The page samples a view only while it is open.";
    return emptyView("This view has no sample from then", hint);
  }
  return draw?.(state) ?? [];
}
