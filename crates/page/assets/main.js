// The page's state, the loops that refresh it, and what clicks do to it.

import { box, show } from "./dom.js";
import { FIRST_DRAFT, clientFaultsPanel, faultText, faultsInForcePanel } from "./faults.js";
import { lessonPanel, recordsPanel, toolbar } from "./lab.js";
import * as panels from "./panels.js";
import { partitionPanel } from "./partition.js";
import { FIRST_VIEW, isView, viewPanel, viewRequest, viewTabs } from "./views.js";

const REFRESH_MS = 200;
const TIMEOUT_MS = 4000;
const NOTICE_MS = 5000;

/** @type {State} */
const state = {
  picture: null,
  heard: 0,
  trouble: null,
  reports: new Map(),
  lab: null,
  lessons: [],
  records: [],
  selection: { topic: "", index: 0, search: "", from: 0, troubled: false },
  openNode: null,
  draft: FIRST_DRAFT,
  allEvents: false,
  view: FIRST_VIEW,
  viewData: {},
};
let isDrawDue = false;
let noticeTimer = 0;

function draw() {
  if (isDrawDue) return;
  isDrawDue = true;
  requestAnimationFrame(() => {
    isDrawDue = false;
    document.body.classList.toggle("outdated", state.trouble !== null);
    show("status", panels.statusBar(state));
    show("tools", toolbar(state));
    show("lesson", lessonPanel(state));
    show("nodes", panels.nodesPanel(state));
    show("in-force", faultsInForcePanel(state));
    show("client-faults", clientFaultsPanel(state));
    show("topics", panels.topicsPanel(state));
    show("groups", panels.groupsPanel(state));
    const showsReplicas = state.view.name === "replicas";
    show("tabs", viewTabs(state));
    show("view", viewPanel(state));
    show("partition", showsReplicas ? partitionPanel(state) : []);
    show("explanation", showsReplicas ? panels.explanationPanel(state) : []);
    show("partitions", panels.partitionsPanel(state));
    show("records", showsReplicas ? recordsPanel(state) : []);
    show("events", panels.eventsPanel(state));
  });
}

/** @param {string} path @param {Record<string, string | number | boolean>} [parameters] */
function get(path, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).map(([name, value]) => [name, String(value)]));
  return fetch(`page/${path}?${query}`, { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
}

/** @param {string} path @param {string} body */
async function post(path, body) {
  const request = fetch(`page/${path}`, { method: "POST", headers: { "Content-Type": "application/json" }, body });
  const reply = await request.then((response) => response.json()).catch(() => ({ error: "the lab does not answer" }));
  if (!reply.error && !reply.message) return;
  show("notice", [box(reply.error ? "div.bad" : "div", reply.error ?? reply.message)]);
  clearTimeout(noticeTimer);
  noticeTimer = window.setTimeout(() => show("notice", []), NOTICE_MS);
}

/** Repeats `refresh`, whether or not it fails, while the page is in view. @param {() => Promise<void>} refresh */
async function repeat(refresh, interval = REFRESH_MS) {
  for (;;) {
    const pause = new Promise((resolve) => setTimeout(resolve, interval));
    if (!document.hidden) await refresh().catch(() => {});
    draw();
    await pause;
  }
}

async function refreshPicture() {
  const asked = state.selection;
  const response = await get("picture", asked).catch(() => null);
  /** @type {Picture | null} */
  const picture = response?.ok ? await response.json().catch(() => null) : null;
  state.trouble = picture ? null : response ? "no broker answers" : "this page's server does not answer";
  if (!picture) return;
  /** @param {Picture | null} it */
  const subject = (it) =>
    `${it?.cluster_id} ${it?.partition?.explanation.topic}/${it?.partition?.explanation.partition}`;
  if (subject(picture) !== subject(state.picture)) [state.reports, state.records] = [new Map(), []];
  [state.picture, state.heard] = [picture, performance.now()];
  for (const [broker, report] of Object.entries(picture.partition?.replicas ?? {})) {
    if (report) state.reports.set(Number(broker), { report, heard: state.heard });
  }
  // The list of topics is sorted by health, and the page must not wander with it.
  if (picture.partition && state.selection.topic === "") {
    state.selection = { ...state.selection, topic: picture.partition.explanation.topic };
  }
}

async function refreshView() {
  const request = viewRequest(state);
  const response = request && (await get(request.path, request.parameters).catch(() => null));
  if (request) state.viewData = { ...state.viewData, [request.name]: response?.ok ? await response.json() : null };
}

async function refreshLab() {
  const followed = state.lab?.lesson?.topic;
  const followedView = JSON.stringify(state.lab?.lesson?.view);
  state.lab = await (await get("lab")).json();
  const topic = state.lab?.lesson?.topic;
  if (topic && topic !== followed) select(topic, 0);
  const view = state.lab?.lesson?.view;
  if (view && JSON.stringify(view) !== followedView) choose(view);
}

async function refreshRecords() {
  const shown = state.picture?.partition?.explanation;
  const response = shown && (await get("lab/records", { topic: shown.topic, index: shown.partition }));
  state.records = response?.ok ? await response.json() : [];
}

/** @param {string} topic @param {number} index */
function select(topic, index) {
  const listing = topic === state.selection.topic ? {} : { from: 0, troubled: false };
  state.selection = { ...state.selection, ...listing, topic, index };
  writeAddress();
}

/** @param {Partial<ViewChoice>} choice */
function choose(choice) {
  if (isView(choice.name ?? state.view.name)) state.view = { ...state.view, ...choice };
  writeAddress();
}

function writeAddress() {
  const { selection, view } = state;
  const suffix = view.name === FIRST_VIEW.name ? "" : `/${view.name}`;
  history.replaceState(null, "", `#${selection.topic}/${selection.index}${suffix}`);
}

function followAddress() {
  const [, topic, index, name] = location.hash.match(/^#([\w.-]*)\/(\d{1,9})(?:\/(\w+))?$/) ?? [];
  if (topic) select(topic, Number(index));
  if (index) choose({ name: name ?? FIRST_VIEW.name });
}

/** @param {string} fault */
function applyFault(fault) {
  const destroys = /(^|\s)(wipe|corrupt|power-cut)\s/.test(fault) && !state.lab?.lesson;
  if (!destroys || confirm(`This destroys data on that node: ${fault}`)) post("lab/faults", JSON.stringify({ fault }));
}

/** @param {DOMStringMap} data */
function onButton({ fault, order, node, topic, index, from, troubled, view }) {
  const shown = state.picture?.partition?.explanation.topic ?? "";
  if (view) choose(JSON.parse(view));
  if (fault) applyFault(fault);
  if (order) post("lab", order);
  if (order?.includes("start_demo")) select("demo", 0);
  if (node) state.openNode = state.openNode === Number(node) ? null : Number(node);
  if (topic) select(topic, 0);
  if (index) select(shown, Number(index));
  if (from) state.selection = { ...state.selection, from: Number(from) };
  if (troubled !== undefined) state.selection = { ...state.selection, from: 0, troubled: !state.selection.troubled };
}

/** @param {EventTarget | null} target */
function onInput(target) {
  if ((target instanceof HTMLSelectElement || target instanceof HTMLInputElement) && target.form) {
    state.draft = { ...state.draft, [target.name]: target.value.trim() };
  } else if (target instanceof HTMLSelectElement && target.value) {
    post("lab", JSON.stringify({ do: "start_lesson", name: target.value }));
    target.value = "";
  } else if (target instanceof HTMLInputElement) {
    if (target.id === "search") state.selection = { ...state.selection, search: target.value };
    if (target.id === "everything") state.allEvents = target.checked;
    if (target.id === "jump" && target.value && target.validity.valid) {
      select(state.picture?.partition?.explanation.topic ?? "", target.valueAsNumber);
      state.selection = { ...state.selection, from: target.valueAsNumber };
    }
  }
}

document.addEventListener("click", ({ target }) => {
  if (target instanceof Element) onButton(target.closest("button")?.dataset ?? {});
  draw();
});
document.addEventListener("input", ({ target }) => {
  onInput(target);
  draw();
});
document.addEventListener("submit", (event) => {
  event.preventDefault();
  applyFault(faultText(state.draft));
});
addEventListener("hashchange", followAddress);
followAddress();
repeat(refreshPicture);
repeat(refreshView);

// A node has no such route.
const lessons = await fetch("page/lab/lessons");
if (lessons.ok) {
  state.lessons = await lessons.json();
  repeat(refreshLab);
  repeat(refreshRecords, 2 * REFRESH_MS);
}
