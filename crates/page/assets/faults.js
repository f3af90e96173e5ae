// The lab's faults between clients and brokers, and the list of all faults in force.

import { box, counted, make } from "./dom.js";
import { faultButton, orderButton } from "./lab.js";

const FILTER = ["topic", "client", "count"];
/**
 * Each kind of fault: its label, the fields that it uses, and its text.
 * @type {Record<string, [label: string, fields: string[], text: (draft: Draft) => string]>}
 */
const KINDS = {
  "lose-reply": ["Lose the reply", ["api", ...FILTER], (it) => `lose-reply ${it.api}${options(it)}`],
  fail: ["Answer with an error", ["api", "error", ...FILTER], (it) => `fail ${it.api} ${it.error}${options(it)}`],
  delay: ["Delay the reply", ["api", "delay", ...FILTER], (it) => `delay ${it.api} --delay ${it.delay}${options(it)}`],
  late: ["Deliver it late", ["api", "delay", ...FILTER], (it) => `late ${it.api} --delay ${it.delay}${options(it)}`],
  before: ["Fire a fault before", ["api", "fire", ...FILTER], (it) => `on ${it.api} --before${options(it)} ${it.fire}`],
  after: ["Fire a fault after", ["api", "fire", ...FILTER], (it) => `on ${it.api} --after${options(it)} ${it.fire}`],
  isolate: ["Isolate a client", ["client"], (it) => `isolate client:${it.client}`],
  cut: ["Cut a client off", ["client", "broker"], (it) => `cut client:${it.client} ${it.broker}`],
  slow: [
    "Slow a client",
    ["client", "broker", "delay"],
    (it) => `slow client:${it.client} ${it.broker} --delay ${it.delay}`,
  ],
};
/** @type {[name: string, label: string, initial: string, suggestions: string[]][]} */
const FIELDS = [
  ["api", "Request", "produce", ["produce", "fetch", "offset-commit", "heartbeat", "join-group", "end-txn"]],
  ["error", "Error", "NOT_ENOUGH_REPLICAS", ["NOT_ENOUGH_REPLICAS", "NOT_LEADER_OR_FOLLOWER", "NOT_COORDINATOR"]],
  ["fire", "Fire", "kill 1", []],
  ["topic", "Topic", "", []],
  ["client", "Client", "", ["highwater-checker"]],
  ["broker", "Broker", "brokers", []],
  ["delay", "Delay", "2s", []],
  ["count", "Count", "1", ["1", "10", "all"]],
];

/** @type {Draft} */
export const FIRST_DRAFT = { kind: "lose-reply", ...Object.fromEntries(FIELDS.map(([name, , it]) => [name, it])) };

/** Returns the fault as `highwater fault` spells it. @param {Draft} draft */
export function faultText(draft) {
  return KINDS[draft.kind][2](draft);
}

/** @param {State} state */
export function clientFaultsPanel({ lab, draft }) {
  if (!lab) return [];
  const kinds = Object.entries(KINDS).map(([kind, [label]]) => make("option", { value: kind }, label));
  const [, used] = KINDS[draft.kind];
  // Fields that a kind does not use are only hidden, so that they keep what was typed.
  const fields = FIELDS.map(([name, label, value, suggestions]) => {
    const placeholder = value === "" && used.includes("api") && "any";
    return make(
      "label",
      { hidden: !used.includes(name) },
      box("small", label),
      make("input", { name, value, placeholder, list: `${name}-suggestions`, spellcheck: "false" }),
      make("datalist", { id: `${name}-suggestions` }, suggestions.map((it) => make("option", { value: it }))),
    );
  });
  const kind = make("select", { name: "kind", "aria-label": "Kind of fault" }, kinds);
  const apply = box("div.node", box("code", faultText(draft)), make("button", { type: "submit" }, "Apply"));
  return [box("h2", "Client faults"), make("form", { autocomplete: "off" }, kind, fields, apply)];
}

/** @param {State} state */
export function faultsInForcePanel({ lab }) {
  if (!lab?.faults.length) return [];
  const rows = lab.faults.map(({ fault, fired, error }) => {
    const status = error ? box("small.bad", error) : fired !== null && box("small", `fired ${counted(fired, "time")}`);
    const end = orderButton("End", { do: "end_fault", fault }, "restore");
    return box("div.node", box("div.name", box("code", fault), status), end);
  });
  return [box("h2", "In force", faultButton("Heal all", "heal", "restore")), box("div.rows", rows)];
}

/** @param {Draft} draft */
function options(draft) {
  const given = FILTER.filter((name) => draft[name] && !(name === "count" && draft[name] === "1"));
  return given.map((name) => ` --${name} ${draft[name]}`).join("");
}
