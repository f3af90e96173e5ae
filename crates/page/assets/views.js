// The views in the page's centre, and the tabs that choose one.
//
// A view is a pure function of the state: it fetches nothing, keeps nothing and reads no clock. So it draws a past or a
// recorded state as it draws the live one.

import { CONTROLLER } from "./controller.js";
import { make } from "./dom.js";
import { GROUP } from "./group.js";
import { LOG } from "./log.js";
import { PRODUCER } from "./producer.js";
import { RECORD } from "./record.js";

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

/** @param {State} state */
export function viewTabs({ view }) {
  return Object.entries(VIEWS).map(([name, { label }]) =>
    make("button", { "data-view": JSON.stringify({ name }), "aria-current": name === view.name }, label),
  );
}

/** @param {State} state */
export function viewPanel(state) {
  return VIEWS[state.view.name].draw?.(state) ?? [];
}
