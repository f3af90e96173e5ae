// The page's state, the loops that refresh it, and what clicks do to it.

import { box, show } from "./dom.js";
import { FIRST_DRAFT, clientFaultsPanel, faultText, faultsInForcePanel } from "./faults.js";
import { framesOf, placeOf, shownPartition } from "./frames.js";
import { lessonPanel, recordsPanel, toolbar } from "./lab.js";
import * as panels from "./panels.js";
import { partitionPanel } from "./partition.js";
import { pastState } from "./past-state.js";
import { recordingPanel, showRewindBar } from "./rewind-bar.js";
import { Rewind } from "./rewind.js";
import { addLab, addPicture, addSample, newTimeline, recordedTimeline } from "./timeline.js";
import { FIRST_VIEW, isView, viewKey, viewPanel, viewRequest, viewTabs } from "./views.js";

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
  timeline: newTimeline(null),
  cursor: null,
  isReplaying: false,
  recording: null,
  past: null,
};
const rewind = new Rewind(state, (topic, view) => {
  if (topic) select(topic, 0);
  if (view) choose(view);
  draw();
});
let isDrawDue = false;
let noticeTimer = 0;

function draw() {
  if (isDrawDue) return;
  isDrawDue = true;
  requestAnimationFrame(() => {
    isDrawDue = false;
    const frames = framesOf(state);
    const place = placeOf(state, frames);
    const drawn = state.cursor && frames[place] ? pastState(state, frames[place]) : state;
    document.body.classList.toggle("outdated", drawn.trouble !== null);
    document.body.classList.toggle("past", drawn.past !== null);
    showRewindBar(drawn, frames, place);
    show("status", panels.statusBar(drawn));
    show("tools", toolbar(state));
    show("lesson", state.recording ? recordingPanel(drawn) : lessonPanel(state));
    show("nodes", panels.nodesPanel(drawn));
    show("in-force", faultsInForcePanel(drawn));
    show("client-faults", clientFaultsPanel(state));
    show("topics", panels.topicsPanel(drawn));
    show("groups", panels.groupsPanel(drawn));
    const showsReplicas = state.view.name === "replicas";
    show("tabs", viewTabs(drawn));
    show("view", viewPanel(drawn));
    show("partition", showsReplicas ? partitionPanel(drawn) : []);
    show("explanation", showsReplicas ? panels.explanationPanel(drawn) : []);
    show("partitions", panels.partitionsPanel(drawn));
    show("records", showsReplicas ? recordsPanel(drawn) : []);
    show("events", panels.eventsPanel(drawn));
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
  const asked = { ...state.selection, after: state.timeline.events.at(-1)?.sequence ?? 0 };
  const response = await get("picture", asked).catch(() => null);
  /** @type {Picture | null} */
  const picture = response?.ok ? await response.json().catch(() => null) : null;
  state.trouble = picture ? null : response ? "no broker answers" : "this page's server does not answer";
  if (!picture) return;
  // A lesson has a cluster of its own, whose events are numbered anew.
  if (picture.cluster_id !== state.timeline.clusterId) {
    rewind.run("live");
    state.timeline = newTimeline(picture.cluster_id);
    if (asked.after > 0) picture.changes = [];
  }
  addPicture(state.timeline, picture);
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
  const [request, key, { timeline }] = [viewRequest(state), viewKey(state, shownPartition(state)), state];
  if (!request || !key) return;
  const response = await get(request.path, request.parameters).catch(() => null);
  const data = response?.ok ? await response.json() : null;
  state.viewData = { ...state.viewData, [request.name]: data };
  // The timeline goes by the server's clock.
  const time = Math.round((state.picture?.time ?? 0) + performance.now() - state.heard);
  if (data) addSample(timeline, key, time, null, data);
}

async function refreshLab() {
  const followed = state.lab?.lesson?.topic;
  const followedView = JSON.stringify(state.lab?.lesson?.view);
  const { timeline } = state;
  state.lab = await (await get("lab")).json();
  if (state.lab) addLab(timeline, state.lab);
  const topic = state.lab?.lesson?.topic;
  if (topic && topic !== followed) select(topic, 0);
  const view = state.lab?.lesson?.view;
  if (view && JSON.stringify(view) !== followedView) choose(view);
}

async function refreshRecords() {
  // This is a fetch, which the One record view would show among those of real consumers.
  const shown = state.view.name === "replicas" && state.picture?.partition?.explanation;
  const response = shown ? await get("lab/records", { topic: shown.topic, index: shown.partition }) : null;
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

/** @param {string} address */
function followAddress(address) {
  const [, topic, index, name] = address.match(/^#([\w.-]*)\/(\d{1,9})(?:\/(\w+))?$/) ?? [];
  if (topic) select(topic, Number(index));
  if (index) choose({ name: name ?? FIRST_VIEW.name });
}

/** @param {string} fault */
function applyFault(fault) {
  const destroys = /(^|\s)(wipe|corrupt|power-cut)\s/.test(fault) && !state.lab?.lesson;
  if (!destroys || confirm(`This destroys data on that node: ${fault}`)) post("lab/faults", JSON.stringify({ fault }));
}

/** @param {DOMStringMap} data */
function onButton({ fault, order, node, topic, index, from, troubled, view, rewind: command }) {
  const shown = shownPartition(state).topic;
  if (command) rewind.run(command);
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
    if (target.id === "rewind-slider") rewind.seek(target.valueAsNumber);
    if (target.id === "everything") state.allEvents = target.checked;
    if (target.id === "jump" && target.value && target.validity.valid) {
      select(state.picture?.partition?.explanation.topic ?? "", target.valueAsNumber);
      state.selection = { ...state.selection, from: target.valueAsNumber };
    }
  }
}

/** @param {Recording} recording */
function openRecording(recording) {
  state.recording = { title: recording.title, outcome: recording.outcome };
  state.timeline = recordedTimeline(recording);
  document.title = `${recording.title} · Highwater`;
  const samples = state.timeline.samples.toSorted((one, other) => one.time - other.time);
  state.selection.topic = samples.find(({ key }) => key.startsWith("partition "))?.data.explanation.topic ?? "";
  state.view = { ...state.view, group: samples.find(({ key, data }) => key.startsWith("group ") && data)?.data.group };
  const address = location.hash;
  rewind.begin();
  followAddress(address);
  draw();
}

async function followCluster() {
  followAddress(location.hash);
  repeat(refreshPicture);
  repeat(refreshView);
  // A node has no such route.
  const lessons = await fetch("page/lab/lessons");
  if (!lessons.ok) return;
  state.lessons = await lessons.json();
  repeat(refreshLab);
  repeat(refreshRecords, 2 * REFRESH_MS);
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
document.addEventListener("keydown", (event) => {
  const command = { ArrowLeft: "previous", ArrowRight: "next" }[event.key];
  const isInField = event.target instanceof Element && event.target.matches("input:not([type=checkbox]), select");
  if (!command || isInField || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  rewind.run(command);
});
addEventListener("hashchange", () => {
  followAddress(location.hash);
  draw();
});

const recorded = document.getElementById("recording")?.textContent;
if (recorded) openRecording(JSON.parse(recorded));
else await followCluster();
