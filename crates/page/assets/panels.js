// The panels around the partition: status, nodes, topics, groups, the explanation and the events.

import { box, counted, make, number, seconds } from "./dom.js";
import { shownGroup } from "./group.js";
import { faultsOf, linkTrouble, powerButton } from "./lab.js";
import { choiceButton, clock, shortened, toneClass } from "./view-parts.js";

const HEALTH = {
  healthy: ["good", "healthy"],
  under_replicated: ["warning", "under-replicated"],
  under_min_isr: ["bad", "below minimum ISR"],
  offline: ["bad", "offline"],
};
const TROUBLES = /** @type {const} */ (["offline", "under_min_isr", "under_replicated"]);
/** As many as the server lists. */
const PAGE_OF_PARTITIONS = 96;

/** @param {Health} health @param {number} [count] */
export function healthBadge(health, count) {
  const [tone, words] = HEALTH[health];
  return box(`span.badge.${tone}`, count === undefined ? words : `${number(count)} ${words}`);
}

/** @param {State} state */
export function statusBar({ picture, trouble, heard, past, recording }) {
  if (trouble !== null) {
    const age = picture ? `. What you see is ${seconds(performance.now() - heard)} old.` : "";
    return [box("span.badge.bad.outdated", `Stale: ${trouble}${age}`)];
  }
  if (!picture) return [];
  const { tally, brokers, quorum } = picture;
  const troubles = TROUBLES.filter((health) => tally[health] > 0).map((health) => healthBadge(health, tally[health]));
  const suspects = brokers.filter(({ suspicions }) => suspicions.length > 0).length;
  return [
    past ? box("span.rewound", recording ? "Recording" : "Rewound") : box("span.live", "Live"),
    box("span", `${brokers.filter(({ state }) => state === "active").length} of ${counted(brokers.length, "broker")}`),
    box("span", counted(tally.partitions, "partition")),
    quorum === false && box("span.badge.bad", "no active controller"),
    suspects > 0 && box("span.badge.warning", counted(suspects, "suspect broker")),
    ...troubles,
  ];
}

/** @param {State} state */
export function nodesPanel(state) {
  const { picture, lab } = state;
  /** @param {"broker" | "controller"} role @param {{ id: number }[]} known */
  const ids = (role, known) => (lab?.cluster.nodes.filter((node) => node.role === role) ?? known).map(({ id }) => id);
  const brokers = ids("broker", picture?.brokers ?? []).map((id) => {
    const broker = picture?.brokers.find((other) => other.id === id);
    if (!broker || state.trouble !== null) return nodeRow(state, id, "Broker", "plain", "unknown");
    if (!broker.answers) return nodeRow(state, id, "Broker", "bad", "no answer", broker.reason);
    const suspicions = broker.suspicions.join("; ");
    if (suspicions) return nodeRow(state, id, "Broker", "warning", "suspect", suspicions);
    return nodeRow(state, id, "Broker", broker.state === "active" ? "good" : "warning", broker.state, broker.reason);
  });
  const controllers = ids("controller", picture?.voters ?? []).map((id) => {
    if (!picture?.quorum || state.trouble !== null) return nodeRow(state, id, "Controller", "plain", "unknown");
    const [active, term] = picture.controller ?? [];
    if (id === active) return nodeRow(state, id, "Controller", "accent", `active, term ${term}`);
    const isHeard = picture.voters.find((voter) => voter.id === id)?.heard;
    if (isHeard === null) return nodeRow(state, id, "Controller", "plain", "unknown");
    return nodeRow(state, id, "Controller", isHeard ? "good" : "bad", isHeard ? "standby" : "no answer");
  });
  return [...brokers, ...controllers];
}

/**
 * @param {State} state @param {number} id @param {string} role
 * @param {string} tone @param {string} words @param {string} [reason]
 */
function nodeRow(state, id, role, tone, words, reason) {
  const node = state.lab?.cluster.nodes.find((other) => other.id === id);
  const [isOut, isOpen] = [node && node.state !== "running", state.openNode === id];
  const unfold = { "data-node": id, "aria-expanded": `${isOpen}`, "aria-label": `More faults for node ${id}` };
  const troubles = [state.lab && linkTrouble(state.lab, id), node && node.disk !== "ok" && `disk ${node.disk}`];
  const status = [isOut ? node?.state : words, ...troubles].filter(Boolean).join(" · ");
  return box(
    "div.node",
    box(`i.dot.${isOut ? "bad" : tone}`),
    make("div.name", { title: reason }, box("strong", `${role} ${id}`), box("small", status)),
    node && [powerButton(node), make("button.more", unfold, "⋯")],
    node && isOpen && box("div.faults", faultsOf(state, node)),
  );
}

/** @param {State} state */
export function topicsPanel({ picture }) {
  const [topics, shown] = [picture?.topics ?? [], picture?.partition?.explanation.topic];
  const rows = topics.map(({ name, tally }) => {
    const [tone] = HEALTH[TROUBLES.find((health) => tally[health] > 0) ?? "healthy"];
    const attributes = { "data-topic": name, "aria-current": name === shown, title: name };
    const size = box("small", number(tally.partitions));
    return make("button.row", attributes, box(`i.dot.${tone}`), box("span", name), size);
  });
  return listed(rows, picture?.matching ?? 0);
}

/** @param {State} page */
export function groupsPanel(page) {
  const [{ picture }, shown] = [page, page.view.name === "group" && shownGroup(page)];
  const rows = (picture?.groups ?? []).map(({ id, state, members, lag }) => {
    const details = [state, members !== null && counted(members, "member")].filter(Boolean).join(", ");
    const status = box("small", picture?.groups_stale ? "stale" : details);
    const name = make("span.name", { title: id }, box("strong", id), status);
    const badge = box("span.badge", lag === null ? "lag ?" : `lag ${number(lag)}`);
    const choice = { name: "group", group: id };
    return choiceButton("button.node.group", choice, { "aria-current": id === shown }, name, badge);
  });
  return listed(rows, picture?.group_count ?? 0);
}

/** @param {Element[]} rows @param {number} count */
function listed(rows, count) {
  if (count === 0) return [box("p.none", "None")];
  return [...rows, count > rows.length && box("p.none", `and ${number(count - rows.length)} more`)];
}

/** @param {State} state */
export function explanationPanel({ picture }) {
  if (!picture?.partition) return [];
  const { paragraphs, replicas } = picture.partition.explanation;
  const absent = replicas.filter(({ standing }) => standing !== "leader" && standing !== "in_sync");
  const texts = [...paragraphs, ...absent.map(({ text }) => text)];
  const shown = texts.filter(Boolean).map((text) => box("p", text));
  return shown.length > 0 ? [box("h2", "Why it is so"), ...shown] : [];
}

/** @param {State} state */
export function partitionsPanel({ picture, selection, view }) {
  if (view.name === "group" || view.name === "controller") return [];
  if (!picture?.partition || !picture.partitions || picture.partitions.tally.partitions < 2) return [];
  const [{ tally, partitions }, shown] = [picture.partitions, picture.partition.explanation.partition];
  const next = (partitions.at(-1)?.index ?? 0) + 1;
  const hasMore = partitions.length === PAGE_OF_PARTITIONS && next < tally.partitions;
  const earlier = selection.troubled ? 0 : Math.max(0, selection.from - PAGE_OF_PARTITIONS);
  const cells = partitions.map(({ index, health, leader }) => {
    const title = `${HEALTH[health][1]}, ${leader === null ? "no leader" : `led by broker ${leader}`}`;
    return make(`button.${HEALTH[health][0]}`, { "data-index": index, "aria-current": index === shown, title }, index);
  });
  const jump = { id: "jump", type: "number", min: 0, max: tally.partitions - 1, placeholder: "Go to" };
  const paging = tally.partitions > PAGE_OF_PARTITIONS && [
    make("input", { ...jump, "aria-label": "Go to" }),
    make("button", { "data-troubled": "", "aria-pressed": `${selection.troubled}` }, "In trouble"),
    make("button", { "data-from": earlier, disabled: selection.from === 0 }, "Earlier"),
    make("button", { "data-from": next, disabled: !hasMore }, "Later"),
  ];
  return [box("h2", counted(tally.partitions, "partition"), box("span.paging", paging)), box("div.grid", cells)];
}

/** @param {State} state */
export function eventsPanel({ picture, allEvents, past }) {
  const shown = picture?.partition?.explanation;
  /** @param {EventLine} event */
  const isWanted = ({ partition }) =>
    allEvents || !partition || (partition[0] === shown?.topic && partition[1] === shown.partition);
  // The events of a past frame have been chosen already.
  return (picture?.events ?? []).filter((event) => past || isWanted(event)).map((event) => {
    const { time, subject, change, reason, tone } = event;
    return make(
      "li",
      { "aria-current": event === past?.frame.entry },
      box(`i.dot.${toneClass(tone)}`),
      box("div.subject", box("strong", subject), box("time", clock(time))),
      make("div", { title: change }, shortened(change)),
      box("small", reason),
    );
  });
}
