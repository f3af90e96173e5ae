// The steps of a group's rebalances: what changed at each, in words, and who had which partition after it.

import { box, make } from "./dom.js";
import { term } from "./glossary.js";
import { choiceButton, clock, colour, prose, table } from "./view-parts.js";

/** @typedef {ReturnType<typeof memberNames>} Names */

const SHOWN_STEPS = 7;
const SHOWN_PARTITIONS = 8;
const LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ";

/** Member ids are long, so each member gets a letter, in the order in which they came. @param {GroupView} data */
export function memberNames({ steps, explanation, partitions }) {
  const members = [...(steps ?? []).flatMap((step) => step.members), ...(explanation?.members ?? [])];
  const ids = [
    ...new Set([...members.map(({ id }) => id), ...(partitions ?? []).flatMap(({ owner }) => owner?.[0] ?? [])]),
  ];
  /** @param {string} id */
  const letter = (id) => {
    const place = ids.indexOf(id);
    return `${LETTERS[place % LETTERS.length]}${Math.floor(place / LETTERS.length) || ""}`;
  };
  return {
    letter,
    badge: (/** @type {string} */ id) => box(`span.letter.${colour(ids.indexOf(id))}`, letter(id)),
    shorten: (/** @type {string} */ text) => ids.reduce((rest, id) => rest.replaceAll(id, letter(id)), text),
  };
}

/** Such as `orders/0,1 payments/2`. @param {Assignment} assignment */
export function assignmentText(assignment) {
  return Object.entries(assignment)
    .map(([topic, indexes]) => `${topic}/${indexes.join(",")}`)
    .join(" ");
}

/** @param {GroupView} data @param {Names} names @param {boolean} showsAll */
export function rebalanceSection({ steps, explanation }, names, showsAll) {
  const title = box("span", term("rebalance", "Rebalances"), ", step by step");
  const told = (steps ?? []).map((step, place, all) => ({
    step,
    text: place === 0 ? "Before." : describe(all[place - 1], step, names).join(" "),
  }));
  const changes = told.filter(({ text }) => text);
  if (changes.length < 2) {
    const hint = steps
      ? "Start or stop a consumer of this group, and each step of the rebalance that follows will appear here."
      : "This group is too large for its steps to be noted.";
    const last = (explanation?.paragraphs ?? []).map((text) => prose(names.shorten(text)));
    return box("section.view", box("h2", title), last, box("p.none", hint));
  }
  const shown = showsAll ? changes : changes.slice(-SHOWN_STEPS);
  const owned = changes.flatMap(({ step }) =>
    step.members.flatMap(({ owns, gains }) => [...listOf(owns), ...listOf(gains)]),
  );
  const partitions = [...new Set(owned)].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const columns = partitions.slice(0, SHOWN_PARTITIONS);
  const rows = shown.map(({ step, text }) => {
    const owners = columns.map((name) => {
      const owner = step.members.find(({ owns }) => listOf(owns).includes(name));
      return box("td.owner", owner ? names.badge(owner.id) : box("span.letter.nobody", "–"));
    });
    const time = box("td", box("time", clock(step.time)));
    return make("tr", { "data-state": step.state }, time, box("td.words", text), owners);
  });
  const heads = columns.map((name) => make("span", { title: name }, name.slice(name.lastIndexOf("/") + 1)));
  const toggle = changes.length > SHOWN_STEPS && [
    choiceButton("button", { allSteps: !showsAll }, { "aria-pressed": `${showsAll}` }, `All ${changes.length} steps`),
  ];
  const which = partitions.length > columns.length ? `the first ${columns.length} partitions` : "each partition";
  return box(
    "section.view",
    box("h2", title, toggle),
    table(["Time", "What happened", ...heads], rows, "steps-table"),
    box("div.legend", `The columns show who has ${which} after the step. Nobody reads one with a dash.`),
  );
}

/** @param {Assignment} assignment */
function listOf(assignment) {
  return Object.entries(assignment).flatMap(([topic, indexes]) => indexes.map((index) => `${topic}/${index}`));
}

/** The partitions of one assignment that another lacks. @param {Assignment} own @param {Assignment} [other] */
function beyond(own, other = {}) {
  const known = new Set(listOf(other));
  const rest = Object.entries(own).map(([topic, all]) => [topic, all.filter((it) => !known.has(`${topic}/${it}`))]);
  return assignmentText(Object.fromEntries(rest.filter(([, indexes]) => indexes.length > 0)));
}

/** @param {GroupStep} before @param {GroupStep} after @param {Names} names */
function describe(before, after, names) {
  const isClassic = after.protocol === "classic";
  const gone = before.members.filter(({ id }) => after.members.every((member) => member.id !== id));
  const come = after.members.filter(({ id }) => before.members.every((member) => member.id !== id));
  const begins = after.cause !== null && before.state !== after.state;
  const sentences = [
    ...come.map(({ id }) => !(begins && after.cause?.includes(id)) && `${names.letter(id)} joins.`),
    ...gone.map(({ id }) => !(begins && after.cause?.includes(id)) && `${names.letter(id)} is gone.`),
    begins && `A rebalance begins, because ${names.shorten(after.cause ?? "")}.`,
  ];
  const later = [
    after.generation > before.generation && `${isClassic ? "Generation" : "Epoch"} ${after.generation} begins.`,
  ];
  for (const member of after.members) {
    const [name, old] = [names.letter(member.id), before.members.find(({ id }) => id === member.id)];
    const [lost, won] = [beyond(old?.owns ?? {}, member.owns), beyond(member.owns, old?.owns)];
    const planned = beyond(member.gains, old?.gains);
    const awaits = (/** @type {Member["awaited"]} */ step) => member.awaited === step && old?.awaited !== step;
    const hasRejoined = old?.awaited === "join" && member.awaited !== "join";
    sentences.push(
      Boolean(lost) && `${name} gives up ${lost}${hasRejoined ? " and joins again" : ""}.`,
      hasRejoined && !lost && `${name} joins again.`,
      awaits("join") && `${name} has to join again.`,
    );
    later.push(
      awaits("assignments") && `${name} shares out the partitions.`,
      Boolean(planned) && `${name} is to get ${planned}.`,
      awaits("revocation") && `${name} is told to give up ${assignmentText(member.gives_up) || "partitions"}.`,
      Boolean(won) && `${name} gets ${won}.`,
    );
  }
  later.push(before.state !== after.state && after.state === "Stable" && "The group is stable.");
  return [...sentences, ...later].filter(Boolean);
}
