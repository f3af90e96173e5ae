// The Group view: a consumer group's members, and its progress in each partition.

import { box, make, number, seconds } from "./dom.js";
import { term } from "./glossary.js";
import { assignmentText, memberNames, rebalanceSection } from "./rebalance.js";
import { emptyView, fact, table } from "./view-parts.js";

/** @typedef {ReturnType<typeof memberNames>} Names */

const AWAITED = {
  heartbeat: "learns of the change at its next heartbeat",
  revocation: "has to give up partitions",
  join: "has to join again",
  sync: "has to ask for its partitions",
  assignments: "has to share out the partitions",
  successor: "has left, and may come back",
};
const STATES = { Stable: ["good", "stable"], Empty: ["plain", "no members"] };

/** @type {View} */
export const GROUP = {
  label: "Group",
  parameters(state) {
    const group = shownGroup(state);
    return group === undefined ? null : { group };
  },
  draw(state) {
    const [group, data] = [shownGroup(state), state.viewData.group];
    if (group === undefined) return emptyView("There is no group yet", "A consumer with a group.id makes one.");
    if (data?.group !== group) {
      return emptyView(
        data === null ? "The group's coordinator does not answer" : "Waiting for the group's coordinator",
      );
    }
    if (!data.explanation) return emptyView(`There is no group ${group} yet`, "Its first member will appear here.");
    const names = memberNames(data);
    return [groupSection(data, data.explanation, names), rebalanceSection(data, names, Boolean(state.view.allSteps))];
  },
};

/** @param {State} state @returns {string | undefined} */
export function shownGroup({ view, picture }) {
  return view.group ?? picture?.groups[0]?.id;
}

/** @param {GroupView} data @param {NonNullable<GroupView["explanation"]>} explanation @param {Names} names */
function groupSection(data, { state, protocol, generation, assignor, coordinator, members }, names) {
  const [tone, words] = state === "Stable" || state === "Empty" ? STATES[state] : ["warning", "rebalancing"];
  const cards = members.map((member) => memberCard(member, names));
  const partitions = data.partitions ?? [];
  const more = (/** @type {number} */ count) => count > 0 && box("p.none", `and ${number(count)} more`);
  const columns = [term("Partition"), term("Member"), "", term("committed offset", "Committed"), term("Position")];
  const rows = partitions.map((partition) => partitionRow(partition, names));
  return box(
    "section.view",
    box("div.heading", box("h3", data.group), box(`span.badge.${tone}`, words)),
    box(
      "dl.facts",
      fact(term("Members"), number(data.member_count)),
      fact(term("Generation", protocol === "classic" ? "Generation" : "Group epoch"), number(generation)),
      fact("Protocol", protocol, data.member_count > 0 && assignor),
      fact(term("Coordinator"), `broker ${coordinator}`),
      fact(term("Lag"), data.lag === null ? "unknown" : number(data.lag)),
    ),
    box(
      "div.members",
      cards.sort((a, b) => (a.textContent ?? "").localeCompare(b.textContent ?? "")),
    ),
    more(data.member_count - members.length),
    rows.length > 0 && table([...columns, term("high watermark", "End"), "Lag"], rows, "progress-table"),
    more(data.partition_count - partitions.length),
    !data.partitions && box("p.none", "The offsets are unknown, because a broker does not answer."),
    rows.length > 0 &&
      box(
        "div.legend",
        box("span", box("i.accent"), "committed"),
        box("span", box("i.accent.outlined"), "fetched, but a crash would repeat it"),
        box("span", box("i.track"), "not fetched yet"),
      ),
  );
}

/** @param {Member} member @param {Names} names */
function memberCard({ id, client_id, host, owns, awaited, last_heard_ms }, names) {
  return make(
    "div.member",
    { "data-member": id, title: `${id} on ${host}` },
    names.badge(id),
    box(
      "div.name",
      box("strong", client_id || id),
      box("span.owns", assignmentText(owns) || "no partitions"),
      awaited ? box("small.warning", AWAITED[awaited]) : box("small", `heartbeat ${seconds(last_heard_ms)} ago`),
    ),
  );
}

/** @param {GroupPartition} partition @param {Names} names */
function partitionRow({ topic, index, owner, committed, position, end, lag }, names) {
  const name = `${topic}/${index}`;
  const known = [committed, position, end].filter((offset) => offset !== null);
  const to = Math.max(1, ...known);
  // The bar shows the stretch of the log in which the group is, so that a small lag in a long log can be seen.
  const from = Math.max(0, to - Math.max(20, 2 * (to - (committed ?? 0))));
  const percent = (/** @type {number | null} */ offset) => (100 * Math.max(0, (offset ?? 0) - from)) / (to - from);
  const fetched = percent(position) - percent(committed);
  const bar = make(
    "svg.accent",
    { height: 14, "aria-hidden": "true" },
    make("rect.track", { width: "100%", y: 1, height: 12, rx: 3 }),
    make("rect.done", { width: `${percent(committed)}%`, y: 1, height: 12, rx: 3 }),
    fetched > 0 &&
      make("rect.fetched", { x: `${percent(committed)}%`, width: `${fetched}%`, y: 1.5, height: 11, rx: 3 }),
  );
  const cells = Object.entries({ committed, position, end, lag }).map(([style, value]) =>
    box(`td.figure.${style}`, value === null ? "–" : number(value)),
  );
  const member = owner ? make("td", { title: owner[1] }, names.badge(owner[0])) : box("td", box("small", "none"));
  return make("tr", { "data-partition": name }, make("td", { title: name }, name), member, box("td", bar), cells);
}
