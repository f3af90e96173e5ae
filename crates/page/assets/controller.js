// The Controller view: the voters' logs and commit point, their elections, and the brokers' heartbeats.

import { box, make, number, seconds } from "./dom.js";
import { term } from "./glossary.js";
import { faultButton, powerButton } from "./lab.js";
import { clock, colour, emptyView, fact, liveBroker, prose, table } from "./view-parts.js";

/** @typedef {[id: number, report: VoterReport]} Voter */

const ROLES = {
  leader: ["accent", "active"],
  leader_without_majority: ["bad", "no majority"],
  follower: ["good", "standby"],
  leaderless: ["warning", "no leader"],
  candidate: ["warning", "candidate"],
  learner: ["warning", "catching up"],
};
/** @type {Record<string, string | undefined>} */
const KINDS = {
  new_term: "a new leader's first entry",
  membership: "the list of voters",
  controller_changed: "a controller took over",
  broker_changed: "a broker's state changed",
  partitions_changed: "a leader or an ISR changed",
  reported: "an event from a broker",
};
const SHOWN_ENTRIES = 14;
const LISTED_ENTRIES = 3;
const LISTED_VOTES = 7;
const LISTED_BROKERS = 12;

/** @type {View} */
export const CONTROLLER = {
  label: "Controller",
  parameters(state) {
    const broker = liveBroker(state);
    return broker === undefined ? null : { broker };
  },
  draw(state) {
    const data = state.viewData.controller;
    if (!data) return emptyView(data === null ? "No broker answers" : "Waiting for a broker");
    const heard = data.voters.flatMap(([id, report]) => (report ? [/** @type {Voter} */ ([id, report])] : []));
    // A leader that has just been replaced may not know it yet.
    const [leader] = heard.filter(([, { role }]) => role === "leader").sort(([, a], [, b]) => b.term - a.term);
    return [
      logsSection(state, data, heard, leader),
      box("div.halves", electionSection(heard), heartbeatSection(state, leader ?? heard[0])),
    ];
  },
};

/** @param {State} state @param {ControllerView} data @param {Voter[]} heard @param {Voter | undefined} leader */
function logsSection(state, { voters, broker }, heard, leader) {
  const reports = heard.map(([, report]) => report);
  const committed = Math.max(-1, ...reports.map((report) => report.committed ?? -1));
  const last = Math.max(0, ...reports.flatMap(({ entries }) => entries.map(({ index }) => index)));
  const from = Math.max(0, last + 2 - SHOWN_ENTRIES);
  const percent = (/** @type {number} */ index) => `${(100 * Math.max(0, index - from)) / SHOWN_ENTRIES}%`;
  const mark = { x1: percent(committed + 1), x2: percent(committed + 1), y1: 0, y2: "100%" };
  const rows = voters.map(([id, report]) => {
    const [tone, role] = report ? ROLES[report.role] : ["bad", "no answer"];
    const node = state.lab?.cluster.nodes.find((other) => other.id === id);
    const cells = (report?.entries ?? [])
      .filter(({ index }) => index >= from)
      .map((entry) => {
        const style = entry.index <= (report?.committed ?? -1) ? "" : "pending";
        const x = percent(entry.index + 0.5);
        return make(
          "g",
          { "data-entry": entry.index, "data-term": entry.term },
          box("title", `Entry ${entry.index}, of term ${entry.term}: ${entryText(entry.kinds)}`),
          make(`rect.${colour(entry.term)}.${style}`, {
            x: percent(entry.index),
            width: percent(from + 1),
            y: 8,
            height: 34,
            rx: 4,
          }),
          make(`text.${style}`, { x, y: 23 }, entry.index % 10000),
          make(`text.${style}`, { x, y: 35 }, `t${entry.term}`),
        );
      });
    return make(
      `div.log-row.voter.${report ? "" : "stale"}`,
      { "data-voter": id, "data-role": report?.role },
      box("div.who", box("strong", `Voter ${id}`), box(`span.badge.${tone}`, role)),
      box(
        "svg",
        make("rect.track", { width: "100%", y: 8, height: 34, rx: 4 }),
        box("g.cells", cells),
        committed >= from && make("line.watermark", mark),
      ),
      box(
        "div.progress",
        box("div.end", box("span", report && [box("small", "term "), number(report.term)]), node && powerButton(node)),
        box(
          "small",
          report
            ? `log ends at ${number(report.entries.at(-1)?.index ?? report.committed ?? 0)}`
            : `asked by broker ${broker}`,
        ),
      ),
    );
  });
  const voting = voters.filter(([, report]) => report?.role !== "learner").length;
  const majority = Math.floor(voting / 2) + 1;
  const isRight = committed - from >= SHOWN_ENTRIES / 2;
  const label = { x: mark.x1, y: 14, dx: isRight ? -7 : 7, "text-anchor": isRight ? "end" : "start" };
  const axis = committed >= from && [
    make("text.watermark", label, `commit point ${number(committed)}`),
    make("line.watermark", mark),
  ];
  const latest = ((leader ?? heard[0])?.[1].entries ?? []).slice(-LISTED_ENTRIES).reverse();
  const text = leader
    ? "The active controller writes each decision to this log. It counts once a majority of the voters have it."
    : `Nothing is decided until ${majority} voters elect a controller. Brokers go on with the metadata that they have.`;
  return box(
    "section.view",
    box(
      "div.heading",
      box("h3", "The controllers' log"),
      box(`span.badge.${leader ? "good" : "bad"}`, leader ? "has a majority" : "no active controller"),
      state.lab && leader && faultButton("Kill the active one", `kill ${leader[0]}`, "danger"),
    ),
    box(
      "dl.facts",
      fact(term("controller", "Active controller"), leader ? `${leader[0]}` : "none"),
      fact(
        term("Term"),
        reports.length > 0 ? number(leader?.[1].term ?? Math.max(...reports.map((it) => it.term))) : "unknown",
      ),
      fact(term("Commit point"), committed < 0 ? "unknown" : number(committed)),
      fact(term("Majority"), `${majority} of ${voting}`, `${heard.length} answering`),
    ),
    prose(text),
    box("div.log-row.axis", box("div"), box("svg", axis), box("div")),
    rows,
    box(
      "div.legend.entries",
      box(
        "span",
        "A box is an entry: its number, and the term in which it was written. A pale one is not known to be committed.",
      ),
      latest.map(({ index, kinds }) => box("span", box("strong", number(index)), ` ${entryText(kinds)}`)),
    ),
  );
}

/** @param {string[]} kinds */
function entryText(kinds) {
  return kinds.map((kind) => KINDS[kind] ?? kind.replaceAll("_", " ")).join(", ") || "a large change";
}

/** @param {Voter[]} heard */
function electionSection(heard) {
  const votes = heard.flatMap(([voter, report]) =>
    report.votes.map((vote) => ({
      ...vote,
      voter,
      phase: 2 * Number(vote.is_elected) + Number(vote.candidate !== voter),
    })),
  );
  // The voters' clocks differ by more than an election takes, so the order comes from the protocol.
  votes.sort((a, b) => a.term - b.term || a.phase - b.phase || a.time - b.time);
  const rows = votes
    .filter((vote) => vote.term > 0)
    .slice(-LISTED_VOTES)
    .map((vote, place, all) => {
      const { voter, candidate, phase, time } = vote;
      const words = [
        "stands, and asks for votes",
        `votes for ${candidate}`,
        "has a majority, and leads",
        `follows ${candidate}`,
      ];
      const isFirst = all[place - 1]?.term !== vote.term;
      const cells = [box("td", isFirst && box("strong", vote.term)), box("td.words", `${voter} ${words[phase]}`)];
      return make(
        `tr.${isFirst ? "first" : ""}`,
        { "data-term": vote.term },
        cells,
        box("td.figure", box("time", clock(time))),
      );
    });
  return box(
    "section.view",
    box("h2", box("span", term("election", "Elections"))),
    rows.length > 0
      ? table(["Term", "Voter", ""], rows, "votes-table")
      : box("p.none", "No voter that answers has seen one."),
  );
}

/** @param {State} state @param {Voter | undefined} listener */
function heartbeatSection({ picture }, listener) {
  if (!listener) return null;
  const [voter, { heartbeats, session_timeout_ms: limit }] = listener;
  const brokers = picture?.brokers ?? [];
  const rows = brokers.slice(0, LISTED_BROKERS).map(({ id, state }) => {
    const beat = heartbeats.find(({ broker }) => broker === id);
    const heard = beat
      ? box(
          "div.countdown",
          box("small", `${seconds(beat.last_heard_ms)} ago`),
          make("progress", { value: beat.last_heard_ms, max: limit }),
        )
      : box("small.bad", "not connected");
    const name = box("td", box("strong", id), " ", box(`span.badge.${state === "active" ? "good" : "warning"}`, state));
    return make(
      "tr",
      { "data-broker": id },
      name,
      box("td", heard),
      box("td.figure", beat ? number(beat.applied) : "–"),
    );
  });
  return box(
    "section.view",
    box("h2", box("span", term("heartbeat", "Heartbeats"), ` at ${voter}`)),
    table(["Broker", "Last heard", "Has entry"], rows, "heartbeats-table"),
    brokers.length > rows.length && box("p.none", `and ${number(brokers.length - rows.length)} more`),
    prose(`A broker that is silent for ${seconds(limit)}, or whose process is gone, is fenced.`),
  );
}
