// The page's centre: one partition's replicas, drawn as logs on a common axis of offsets.

import { box, make, number, seconds } from "./dom.js";
import { term } from "./glossary.js";
import { faultButton, powerButton } from "./lab.js";
import { healthBadge } from "./panels.js";
import { transactionAt, transactionLegend } from "./transactions.js";
import { colour as nthColour, fact } from "./view-parts.js";

/** @typedef {{ from: number, to: number }} Span The offsets from `from` up to `to`. */

const STANDINGS = {
  leader: ["accent", "leader"],
  in_sync: ["good", "in sync"],
  eligible: ["warning", "eligible"],
  unverified: ["warning", "unverified"],
  out_of_sync: ["bad", "out of sync"],
};
const FEWEST_OFFSETS = 28;
/** With more offsets in view than this, a log is a bar and no longer a row of records. */
const MOST_CELLS = 110;
const MOST_NUMBERED_CELLS = 36;
const MOST_SIGNED_CELLS = 64;
/** The view widens to take in a last stable offset that is at most this far behind. */
const FARTHEST_STABLE_OFFSET = 80;
const MARGIN_OFFSETS = 3;

/** @param {State} state */
export function partitionPanel(state) {
  const partition = state.picture?.partition;
  if (state.past?.absence) return [box("div.empty", box("strong", state.past.absence))];
  if (!partition) {
    const hint = state.lab ? "Start the demo, pick a lesson, or connect any Kafka client." : "It will appear here.";
    const isEmpty = state.picture?.tally.partitions === 0;
    const waiting = state.recording ? "The run ended before its cluster answered" : "Waiting for a broker";
    const title = state.picture ? (isEmpty ? "There is no topic yet" : "No topic matches") : waiting;
    return [box("div.empty", box("strong", title), isEmpty && hint)];
  }
  const { explanation } = partition;
  const name = `${explanation.topic}/${explanation.partition}`;
  const view = viewOf(state, partition);
  const inSync = explanation.replicas.filter(({ standing }) => standing === "leader" || standing === "in_sync").length;
  const accepts = { true: "accepted", false: "refused", null: "unknown" }[`${explanation.accepts_acks_all}`];
  const hasTransactions = showsTransactions(state, view);
  const stable = hasTransactions || explanation.transaction ? explanation.last_stable_offset : null;
  return [
    box(
      "div.heading",
      box("h3", name),
      healthBadge(explanation.health),
      state.lab && explanation.leader !== null && faultButton("Kill the leader", `kill leader:${name}`, "danger"),
    ),
    box(
      "dl.facts",
      fact(term("Leader"), explanation.leader === null ? "none" : `broker ${explanation.leader}`),
      fact(term("Leader epoch"), `${explanation.leader_epoch}`),
      fact(term("In sync"), `${inSync} of ${explanation.replicas.length}`, `minimum ${explanation.min_isr}`),
      fact(term("acks=all", "acks=all writes"), accepts),
      explanation.transaction && oldestTransaction(explanation.transaction),
    ),
    box("div.log-row.axis", box("div"), axis(view, explanation.high_watermark), box("div")),
    ...explanation.replicas.map((facts) => replicaRow(state, partition, facts, view, stable)),
    stable !== null && box("div.log-row.axis.below", box("div"), stableAxis(view, stable), box("div")),
    legend(state, view, stable !== null),
    hasTransactions && transactionLegend(),
  ];
}

/** @param {TransactionFacts} transaction */
function oldestTransaction({ transactional_id, producer_id, age_ms, standing }) {
  const name = transactional_id ?? `producer ${producer_id}`;
  const age = standing === "hanging" ? box("small.bad", `hanging, ${seconds(age_ms)}`) : box("small", seconds(age_ms));
  return box("div.holder", box("dt", "Oldest open transaction"), box("dd", make("span", { title: name }, name), age));
}

/** Whether a transaction's record or marker is drawn. @param {State} state @param {Span} view */
function showsTransactions(state, view) {
  const spans = [...state.reports.values()].flatMap(({ report }) => report.spans);
  return view.to - view.from <= MOST_CELLS && spans.some(({ to }) => to > view.from);
}

/**
 * The offsets in view: every log's end, the high watermark, and the last stable offset unless that is far behind.
 * @param {State} state @param {Partition} partition
 */
function viewOf(state, { explanation, cuts }) {
  const reports = explanation.replicas.flatMap(({ broker }) => state.reports.get(broker)?.report ?? []);
  const marks = [...reports.map((report) => report.log_end.offset), explanation.high_watermark ?? []].flat();
  if (marks.length === 0) marks.push(0);
  const stable = explanation.last_stable_offset;
  if (stable !== null && Math.max(...marks) - stable <= FARTHEST_STABLE_OFFSET) marks.push(stable);
  const lowest = Math.min(...marks);
  // A tail that was cut just now reaches past every log.
  const tails = Object.values(cuts).flatMap((cut) => (cut && cut.to > lowest ? cut.to : []));
  const highest = Math.max(...marks, ...tails);
  // A log that retention or compaction has shortened is shown from its start for as long as that is legible.
  const isShort = highest <= 2 * FEWEST_OFFSETS && reports.some((it) => it.log_start > 0 || it.gaps?.length);
  const width = Math.max(FEWEST_OFFSETS, Math.ceil((highest - lowest) * 1.2) + 2 * MARGIN_OFFSETS);
  const to = Math.max(width, highest + Math.max(1, Math.round(width / 16)));
  return { from: isShort ? 0 : to - width, to };
}

/** @param {Span} view @param {number} offset */
function percent(view, offset) {
  return (100 * (Math.min(Math.max(offset, view.from), view.to) - view.from)) / (view.to - view.from);
}

/** @param {string} selector @param {Span} view @param {Span} span @param {number} y @param {number} height */
function block(selector, view, span, y, height) {
  const [left, right] = [percent(view, span.from), percent(view, span.to)];
  return right > left && make(selector, { x: `${left}%`, width: `${right - left}%`, y, height, rx: 4 });
}

/** @param {Span} view @param {number | null} watermark */
function axis(view, watermark) {
  if (watermark === null) return box("svg");
  const at = percent(view, watermark);
  const label = { x: `${at}%`, y: 14, dx: at > 50 ? -7 : 7, "text-anchor": at > 50 ? "end" : "start" };
  return box(
    "svg",
    make("text.watermark", label, `high watermark ${number(watermark)}`),
    make("line.watermark", { x1: `${at}%`, x2: `${at}%`, y1: 2, y2: "100%" }),
  );
}

/** @param {Span} view @param {number} stable */
function stableAxis(view, stable) {
  const at = percent(view, stable);
  const label = { x: `${at}%`, y: 13, dx: at > 50 ? -7 : 7, "text-anchor": at > 50 ? "end" : "start" };
  const words = `${stable < view.from ? "← " : ""}last stable offset ${number(stable)}`;
  return box("svg", make("text.stable", label, words), stableLine(view, stable));
}

/** @param {Span} view @param {number | null} stable */
function stableLine(view, stable) {
  if (stable === null || stable < view.from) return null;
  const at = `${percent(view, stable)}%`;
  return make("line.stable", { x1: at, x2: at, y1: 0, y2: "100%" });
}

/**
 * @param {State} state @param {Partition} partition @param {ReplicaFacts} facts
 * @param {Span} view @param {number | null} stable
 */
function replicaRow(state, partition, facts, view, stable) {
  const { explanation, replicas, cuts } = partition;
  const [known, cut, watermark] = [state.reports.get(facts.broker), cuts[facts.broker], explanation.high_watermark];
  const [isStale, isMember] = [!replicas[facts.broker], facts.standing === "leader" || facts.standing === "in_sync"];
  const isZombie = !isStale && facts.standing !== "leader" && Boolean(known?.report.leading);
  const end = (known?.report.log_end.offset ?? facts.log_end)?.toLocaleString("en-US") ?? "?";
  const [tone, standing] = STANDINGS[facts.standing];
  const at = watermark === null ? null : `${percent(view, watermark)}%`;
  const node = state.lab?.cluster.nodes.find(({ id }) => id === facts.broker);
  const silence = known ? `no answer for ${seconds(Math.max(0, state.heard - known.heard))}` : "no answer";
  return make(
    `div.log-row.${isStale ? "stale" : ""}`,
    { "data-broker": facts.broker, "data-standing": facts.standing },
    box("div.who", box("strong", `Broker ${facts.broker}`), box(`span.badge.${tone}`, standing)),
    box(
      "svg",
      make("rect.track", { width: "100%", y: 12, height: 34, rx: 4 }),
      box("g.cells", known && cells(view, known.report, (isMember ? watermark : null) ?? known.report.high_watermark)),
      box("g.gaps", known && gaps(view, known.report)),
      box("g.epochs", known && epochLabels(view, known.report)),
      at && make("line.watermark", { x1: at, x2: at, y1: 0, y2: "100%" }),
      stableLine(view, stable),
      box("g.cut", cut && tail(view, cut)),
    ),
    box(
      "div.progress",
      box("div.end", box("span", box("small", "log end "), end), node && powerButton(node)),
      isZombie && box("small.bad", "thinks that it leads"),
      facts.fault && box("small.bad", facts.fault),
      isStale && (state.past?.hasLogs === false ? box("small", "not sampled") : box("small.bad", silence)),
      facts.evicted_in_ms !== null
        ? countdown(facts.evicted_in_ms, replicas[explanation.leader ?? -1]?.leading?.lag_limit_ms ?? 0)
        : !isStale && !isMember && !isZombie && Boolean(facts.lag) && box("small", `${number(facts.lag ?? 0)} behind`),
    ),
  );
}

/** @param {number} left @param {number} limit */
function countdown(left, limit) {
  const bar = make("progress", { value: left, max: limit });
  return box("div.countdown", box("small", `evicted in ${seconds(left)}`), bar);
}

/** A log's stretches, each of one leader epoch, or of none that is known. @param {ReplicaReport} report */
function stretches({ epochs, log_start, log_end }) {
  return [{ epoch: null, start: log_start }, ...epochs]
    .map(({ epoch, start }, index) => ({
      epoch,
      from: Math.max(start, log_start),
      to: Math.min(epochs[index]?.start ?? Infinity, log_end.offset),
    }))
    .filter(({ from, to }) => from < to);
}

/** @param {number | null} epoch */
function colour(epoch) {
  return epoch === null ? "epoch-unknown" : nthColour(epoch);
}

/** @param {Span} view @param {ReplicaReport} report @param {number} committed */
function cells(view, report, committed) {
  const width = view.to - view.from;
  return stretches(report).flatMap(({ epoch, from, to }) => {
    /** @param {Span} span */
    const cell = (span) => block(`rect.${colour(epoch)}.${span.from < committed ? "" : "pending"}`, view, span, 12, 34);
    if (width > MOST_CELLS) {
      return [cell({ from, to: Math.min(to, committed) }), cell({ from: Math.max(from, committed), to })];
    }
    const first = Math.max(from, view.from);
    const offsets = Array.from({ length: Math.min(to, view.to) - first }, (_, index) => first + index);
    const records = offsets.filter((offset) => !report.gaps?.some((gap) => gap[0] <= offset && offset < gap[1]));
    return records.map((offset) => {
      const place = { x: `${percent(view, offset + 0.5)}%`, y: 33 };
      const isNumbered = width <= MOST_NUMBERED_CELLS && view.to <= 1000;
      const transaction = transactionAt(report.spans, offset);
      const text = transaction?.sign ? width <= MOST_SIGNED_CELLS && transaction.sign : isNumbered && `${offset}`;
      const label = text && make(`text.${offset < committed ? "" : "pending"}`, place, text);
      const span = { from: offset, to: offset + 1 };
      const strike = { x1: `${percent(view, offset + 0.1)}%`, x2: `${percent(view, offset + 0.9)}%`, y1: 43, y2: 15 };
      return make(
        `g.${transaction?.style ?? ""}`,
        { "data-offset": offset },
        transaction && box("title", `offset ${offset}, producer ${transaction.producer}: ${transaction.words}`),
        cell(span),
        transaction?.style === "committed" && block("rect.band", view, span, 39, 7),
        transaction?.style === "aborted" && make("line", strike),
        label,
      );
    });
  });
}

/** Marks the offsets whose records compaction has removed. @param {Span} view @param {ReplicaReport} report */
function gaps(view, report) {
  return (report.gaps ?? []).flatMap(([from, to]) => {
    const [left, right] = [percent(view, from), percent(view, to)];
    const label = right - left > 20 && make("text", { x: `${(left + right) / 2}%`, y: 33 }, "compacted away");
    return [block("rect", view, { from, to }, 13, 32), label];
  });
}

/**
 * Names each epoch where it begins, so that its colour need not be told apart.
 * @param {Span} view @param {ReplicaReport} report
 */
function epochLabels(view, report) {
  return stretches(report).map(({ epoch, from, to }) => {
    const room = percent(view, to) - percent(view, from);
    const place = { x: `${percent(view, from)}%`, dx: 2, y: 9 };
    return epoch !== null && room > 0 && make("text", place, room > 10 ? `epoch ${epoch}` : epoch);
  });
}

/** @param {Span} view @param {Span & { epoch: number | null }} cut */
function tail(view, cut) {
  const isLeft = percent(view, cut.to) < 70;
  const place = { x: `${percent(view, isLeft ? cut.to : cut.from)}%`, y: 61, dx: isLeft ? 6 : -6 };
  const label = `${cut.to > view.from ? "" : "← "}cut: offsets ${number(cut.from)} to ${number(cut.to - 1)}`;
  return [
    block(`rect.${colour(cut.epoch)}`, view, cut, 51, 12),
    make("line", { x1: `${percent(view, cut.from)}%`, x2: `${percent(view, cut.to)}%`, y1: 57, y2: 57 }),
    make("text", { ...place, "text-anchor": isLeft ? "start" : "end" }, label),
  ];
}

/** @param {State} state @param {Span} view @param {boolean} hasTransactions */
function legend(state, view, hasTransactions) {
  const all = [...state.reports.values()].flatMap(({ report }) => stretches(report));
  const epochs = new Set(all.flatMap(({ epoch, to }) => (epoch !== null && to > view.from ? epoch : [])));
  const keys = [...epochs]
    .sort((a, b) => a - b)
    .map((epoch) => box("span", box(`i.${colour(epoch)}`), `epoch ${epoch}`));
  const pale = box(`i.pending.${colour(Math.max(0, ...epochs))}`);
  const reports = [...state.reports];
  const isSilent = reports.some(([broker]) => !state.picture?.partition?.replicas[broker]);
  const hasGaps = reports.some(([, { report }]) => report.gaps?.some(([, to]) => to > view.from));
  return box(
    "div.legend",
    keys,
    box("span", pale, "pale: ", hasTransactions ? "not replicated yet" : term("not committed")),
    isSilent && box("span", box("i.silent"), "grey: last seen, before its broker fell silent"),
    hasGaps && box("span", box("i.gap"), "no record, after ", term("compaction")),
    box("span.range", `offsets ${number(view.from)} to ${number(view.to - 1)}`),
  );
}
