// What only the lab's page has: fault buttons, the demo, lessons and the latest records.

import { box, make, number } from "./dom.js";
import { explained } from "./glossary.js";
import { lessonList, lessonSection } from "./lesson.js";
import { transactionAt } from "./transactions.js";
import "./what-if.js";

/** @param {string} label @param {string} fault As `highwater fault` spells it. @param {string} [style] */
export function faultButton(label, fault, style = "") {
  return make(`button.${style}`, { "data-fault": fault }, label);
}

/** @param {LabNode} node */
export function powerButton({ id, state }) {
  if (state === "running") return faultButton("Kill", `kill ${id}`);
  if (state === "paused") return faultButton("Resume", `resume ${id}`, "restore");
  return faultButton("Start", `start ${id}`, "restore");
}

/** @param {State} state @param {LabNode} node */
export function faultsOf({ picture }, { id, role }) {
  const shown = role === "broker" && picture?.partition?.explanation;
  return [
    faultButton("Stop", `stop ${id}`),
    faultButton("Restart", `restart ${id}`),
    faultButton("Pause", `pause ${id}`),
    faultButton("Isolate", `isolate ${id}`),
    faultButton("Cut from controllers", `cut ${id} controllers`),
    faultButton("Cut from brokers", `cut ${id} brokers`),
    faultButton("Slow", `slow ${id} ${role}s --delay 1s`),
    faultButton("Disk full", `disk-full ${id}`),
    faultButton("Disk slow", `disk-slow ${id}`),
    faultButton("Disk hang", `disk-hang ${id}`),
    faultButton("Disk error", `disk-error ${id}`),
    faultButton("Heal", `heal ${id}`, "restore"),
    faultButton("Power cut", `power-cut ${id}`, "danger"),
    faultButton("Wipe", `wipe ${id}`, "danger"),
    shown && faultButton("Corrupt", `corrupt ${id} ${shown.topic}/${shown.partition}`, "danger"),
  ];
}

/** @param {Lab} lab @param {number} id */
export function linkTrouble({ cluster }, id) {
  /** @param {number} node @param {string} state */
  const peers = (node, state) => {
    const links = cluster.links.filter((link) => link.state === state && (link.from === node || link.to === node));
    return [...new Set(links.map(({ from, to }) => (from === node ? to : from)))];
  };
  /** @param {number} node */
  const isIsolated = (node) => peers(node, "cut").length === cluster.nodes.length - 1;
  if (isIsolated(id)) return "isolated";
  const [cut, slow] = [peers(id, "cut").filter((peer) => !isIsolated(peer)), peers(id, "slow")];
  const troubles = [cut.length && `cut from ${cut.join(", ")}`, slow.length && `slow to ${slow.join(", ")}`];
  return troubles.filter(Boolean).join(", ");
}

/** @param {State} state */
export function toolbar({ lab, lessons, recording }) {
  if (recording) return [box("small", "Outcome"), box(`span.badge.${recording.outcome.tone}`, recording.outcome.text)];
  if (!lab) return [];
  const demo = lab.demo?.state;
  const running = orderButton(demo === "checking" ? "Checking…" : "Stop and check", { do: "stop_demo" }, "primary");
  const starters = [
    orderButton("Start the demo", { do: "start_demo", acks_all: true }, "primary"),
    orderButton("with acks=1", { do: "start_demo", acks_all: false }),
  ];
  return [
    lessonList(lessons),
    box("span.pair", !lab.lesson && (demo === "writing" || demo === "checking" ? running : starters)),
  ];
}

/** @param {State} state */
export function lessonPanel({ lab }) {
  if (!lab?.lesson) {
    if (lab?.demo?.state !== "done") return [];
    const badge = box(`span.badge.${lab.demo.clean ? "good" : "bad"}`, lab.demo.clean ? "clean" : "not clean");
    return [box("section", box("div.heading", box("h3", "The demo's verdict"), badge), box("pre", lab.demo.report))];
  }
  return [lessonSection(lab.lesson)];
}

/** @param {State} state */
export function recordsPanel({ records, picture }) {
  if (records.length === 0) return [];
  const spans = picture?.partition?.replicas[picture.partition.explanation.leader ?? -1]?.spans ?? [];
  const hasTransactions = records.some(({ offset }) => transactionAt(spans, offset));
  /** @param {string | null} text */
  const cell = (text) => (text === null ? box("td.null", "null") : box("td", text));
  const rows = records.map(({ offset, key, value }) => {
    const transaction = transactionAt(spans, offset);
    const status = hasTransactions && box("td", transaction?.words);
    // A marker's key and value are the broker's own bytes.
    const contents = transaction?.sign ? [box("td"), box("td")] : [cell(key), cell(value)];
    return box(`tr.${transaction?.style ?? ""}`, box("td", number(offset)), status, contents);
  });
  const names = ["Offset", hasTransactions && "Transaction", "Key", "Value"];
  const head = box("tr", names.map((name) => name && box("th", explained(name))));
  const title = hasTransactions ? "Latest replicated records" : "Latest committed records";
  return [box("h2", box("span", explained(title))), box("table", box("tbody", head, rows.reverse()))];
}

/** @param {string} label @param {object} order @param {string} [style] */
export function orderButton(label, order, style = "", disabled = false) {
  return make(`button.${style}`, { "data-order": JSON.stringify(order), disabled }, label);
}
