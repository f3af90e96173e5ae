// What several views are made of.

import { box, make, number } from "./dom.js";
import { explained } from "./glossary.js";

/** @typedef {import("./dom.js").Child} Child */

const COLOURS = 6;
const BYTE_UNITS = ["bytes", "KiB", "MiB", "GiB", "TiB"];
/** @type {[name: string, millis: number][]} */
const TIME_UNITS = [
  ["days", 86_400_000],
  ["hours", 3_600_000],
  ["min", 60_000],
  ["s", 1000],
];

/** The class of the nth colour. @param {number} index */
export function colour(index) {
  return `epoch-${index % COLOURS}`;
}

/** @param {Child} name @param {Child} value @param {Child} [aside] */
export function fact(name, value, aside) {
  return box("div", box("dt", name), box("dd", value, aside && box("small", aside)));
}

/** A paragraph whose terms explain themselves. @param {string} text @param {Set<string>} [seen] */
export function prose(text, seen) {
  return box("p.prose", explained(text, seen));
}

/** A section that stands in for a view. @param {string} title @param {string} [hint] */
export function emptyView(title, hint) {
  return [box("section", box("div.empty", box("strong", title), hint))];
}

/** Says why a view of a topic has nothing to draw. @param {State} state @param {unknown} data */
export function missingView({ picture, lab }, data) {
  if (picture?.tally.partitions === 0) {
    return emptyView("There is no topic yet", lab ? "Start the demo, pick a lesson, or connect any Kafka client." : "");
  }
  return emptyView(data === null ? "The broker does not answer" : "Waiting for a broker");
}

/**
 * A button that changes what is chosen in the views.
 * @param {string} selector @param {Partial<ViewChoice>} choice
 * @param {import("./dom.js").Attributes} attributes @param {...(Child | Child[])} children
 */
export function choiceButton(selector, choice, attributes, ...children) {
  return make(selector, { "data-view": JSON.stringify(choice), ...attributes }, ...children);
}

/** Returns a broker that answers, and if possible one that reaches the controllers. @param {State} state */
export function liveBroker({ picture }) {
  const answering = (picture?.brokers ?? []).filter(({ answers }) => answers);
  const isSound = (/** @type {Picture["brokers"][0]} */ it) => it.state === "active" && it.suspicions.length === 0;
  return (answering.find(isSound) ?? answering[0])?.id;
}

/**
 * The parameters that name the shown partition, and the broker to ask: its leader, or else a replica that answers.
 * @param {State} state @param {Place | null} [place]
 */
export function partitionParameters({ picture }, place) {
  if (!picture?.partition) return null;
  const { explanation, replicas } = picture.partition;
  const broker = [explanation.leader ?? -1, ...Object.keys(replicas).map(Number)].find((id) => replicas[id]);
  const { topic, partition: index } = explanation;
  const offset = offsetIn({ topic, index }, place);
  return broker === undefined ? null : { topic, index, broker, ...(offset !== null && { offset }) };
}

/** @param {State} state @param {{ topic: string, index: number }} data */
export function isShownPartition({ picture }, { topic, index }) {
  return picture?.partition?.explanation.topic === topic && picture.partition.explanation.partition === index;
}

/** @param {{ topic: string, index: number }} partition @param {number} offset @returns {Place} */
export function placeIn({ topic, index }, offset) {
  return [`${topic}/${index}`, offset];
}

/**
 * Returns a place's offset, if it is in this partition.
 * @param {{ topic: string, index: number }} partition @param {Place | null} [place]
 */
export function offsetIn({ topic, index }, place) {
  return place?.[0] === `${topic}/${index}` ? place[1] : null;
}

/**
 * A window's records, and its batches whose records are not shown, in order.
 * @param {LogWindow | null} window @returns {LogItem[]}
 */
export function itemsOf(window) {
  if (!window) return [];
  const records = window.records.map((record) => ({ from: record.offset, to: record.offset + 1, record }));
  const batches = window.batches.filter(({ is_read }) => !is_read);
  const unread = batches.map(({ base, next }) => ({ from: Math.max(base, window.from), to: next, record: null }));
  return [...records, ...unread].sort((a, b) => a.from - b.from);
}

/** Returns a function that gives each of these keys a colour. @param {(string | null | undefined)[]} keys */
export function keyColours(keys) {
  const sorted = [...new Set(keys.filter((key) => typeof key === "string"))].sort();
  return (/** @type {string | null | undefined} */ key) =>
    typeof key === "string" ? colour(sorted.indexOf(key)) : "epoch-unknown";
}

/** @param {LogRecord} record */
export function recordText({ key, value, standing }) {
  if (standing.kind === "marker") return "a marker that ends a transaction";
  return `${key === null ? "no key" : `key ${key}`}, ${value === null ? "no value" : `value ${value}`}`;
}

/** The offsets from `from` up to `to`. @param {number} from @param {number} to */
export function offsets(from, to) {
  return to - from > 1 ? `${number(from)}–${number(to - 1)}` : number(from);
}

/** @param {number} count */
export function bytes(count) {
  if (count === 1) return "1 byte";
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), BYTE_UNITS.length - 1);
  return `${number(Number((count / 1024 ** power).toFixed(1)))} ${BYTE_UNITS[power]}`;
}

/** @param {number} millis */
export function duration(millis) {
  const [name, size] = TIME_UNITS.find(([, unit]) => millis >= 2 * unit) ?? ["ms", 1];
  return `${number(Math.round(millis / size))} ${name}`;
}

/** The time of day, to the millisecond. @param {number} time */
export function clock(time) {
  return `${new Date(time).toLocaleTimeString("en-GB")}.${String(time % 1000).padStart(3, "0")}`;
}

/** @param {Child[]} names @param {Element[]} rows @param {string} [style] */
export function table(names, rows, style = "") {
  const head = box(
    "tr",
    names.map((name) => make("th", { scope: "col" }, name)),
  );
  return box(`table.plain.${style}`, box("thead", head), box("tbody", rows));
}

/** Without the long path of a tail that was set aside, and with no break inside a list. @param {string} change */
export function shortened(change) {
  return change
    .replace(/, kept at .*\)$/, ")")
    .replaceAll(" -> ", " → ")
    .replace(/(\d,) (?=\d)/g, "$1\u00a0");
}

/** @param {EventLine["tone"]} tone */
export function toneClass(tone) {
  return tone === "election" ? "accent" : tone;
}
