// The One record view: a record's way from its append to each replica, its commit, its producer and its consumers.

import { box, counted, make, number } from "./dom.js";
import { explained, term } from "./glossary.js";
import * as parts from "./view-parts.js";
import { bytes, choiceButton, clock, fact, offsets, placeIn } from "./view-parts.js";

/**
 * One step. `micros` is its time after the append, if that was noted. `isDone` is null if nobody knows.
 * @typedef {{
 *   kind: string, title: string, text: string, micros?: number | null, isDone: boolean | null, isBad?: boolean,
 * }} Step
 */

/** @type {View} */
export const RECORD = {
  label: "One record",
  parameters: (state) => parts.partitionParameters(state, state.view.record),
  draw(state) {
    const [data, partition] = [state.viewData.record, state.picture?.partition];
    if (!data || !partition || !parts.isShownPartition(state, data)) return parts.missingView(state, data);
    const items = parts.itemsOf(data.window);
    const chosen = parts.offsetIn(data, state.view.record);
    const offset = chosen ?? items.at(-1)?.from;
    return [
      pickerSection(data, items, offset, chosen !== null),
      offset !== undefined && waySection(data, partition, offset),
    ];
  },
};

/** @param {RecordView} data @param {number} offset */
function traceOf({ trace }, offset) {
  return trace?.batches.find(({ base, next }) => base <= offset && offset < next);
}

/** @param {RecordView} data @param {LogItem[]} items @param {number | undefined} offset @param {boolean} isChosen */
function pickerSection(data, items, offset, isChosen) {
  const colours = parts.keyColours(items.map(({ record }) => record?.key));
  const cells = items.map(({ from, to, record }) =>
    choiceButton(
      `button.cell.${colours(record?.key)}.${from < data.log.high_watermark ? "" : "pending"}`,
      { record: placeIn(data, from) },
      { "aria-current": from === offset, "aria-label": `Follow offset ${from}`, "data-offset": from },
      box("small", offsets(from, to)),
      box("span", record?.key ?? record?.value ?? "…"),
    ),
  );
  const hint = isChosen
    ? ""
    : items.length > 0
      ? "This follows the newest record. Pick one to stay with it."
      : "Write a record, and it will appear here.";
  return box(
    "section.view",
    box(
      "div.heading",
      box("h3", `${data.topic}/${data.index}`),
      box("small", hint),
      choiceButton("button", { record: null }, { disabled: !isChosen }, "Follow the newest"),
    ),
    box("div.record-cells.picker", cells),
  );
}

/** @param {RecordView} data @param {Partition} partition @param {number} offset */
function waySection(data, partition, offset) {
  const windows = [data.window, data.chosen];
  const record = windows.flatMap((it) => it?.records ?? []).find((it) => it.offset === offset);
  const batch = windows.flatMap((it) => it?.batches ?? []).find(({ base, next }) => base <= offset && offset < next);
  const trace = traceOf(data, offset);
  const isCovered = windows.some((it) => it && it.from <= offset && offset < it.to);
  const isRemoved = isCovered && !record && (batch?.is_read ?? true);
  const absence =
    offset < data.log.start
      ? "It lies before the log's start, so it has been deleted."
      : offset >= data.log.end
        ? "The leader's log does not reach that far. A record that was not committed can be lost in a failover."
        : isRemoved && "Compaction has removed it.";
  if (absence) return box("section.view", box("h2", `Offset ${number(offset)}`), parts.prose(absence));
  const steps = stepsOf(data, partition, offset, trace);
  const longest = Math.max(1, ...steps.map(({ micros }) => micros ?? 0));
  const seen = new Set();
  const rows = steps.map(({ kind, title, text, micros, isDone, isBad }) => {
    const isTimed = typeof micros === "number";
    const [tone, sign] = isBad
      ? ["bad", "✕"]
      : isDone
        ? ["good", "✓"]
        : isDone === null
          ? ["plain", "?"]
          : ["warning", "…"];
    const time = isTimed
      ? `+${(micros / 1000).toFixed(micros < 100_000 ? 2 : 0)} ms`
      : isDone === false
        ? "not yet"
        : "not noted";
    const width = isTimed && `${Math.max(1, (100 * micros) / longest)}%`;
    const bar = make(
      "svg.accent",
      { height: 10, "aria-hidden": "true" },
      width && make("rect.done", { width, height: 10, rx: 3 }),
    );
    return make(
      "li",
      { "data-step": kind, "data-done": isDone === true, "data-micros": micros },
      box(`span.sign.${tone}`, sign),
      box("div", box("strong", title), box("small", explained(text, seen))),
      bar,
      box(isTimed ? "strong.figure" : "small.figure", time),
    );
  });
  /** @param {string | null} text */
  const contents = (text) => make("span.contents", { title: text }, text ?? box("em", "none"));
  const note = trace
    ? `The times count from the append, at ${clock(trace.appended)}, and are all by the leader's clock.`
    : "A leader notes times only while somebody watches, and only for some batches of a busy partition. " +
      "Write a new record to see them.";
  return box(
    "section.view",
    box(
      "dl.facts.one-record",
      fact(term("Offset"), number(offset)),
      record &&
        record.standing.kind !== "marker" && [
          fact(term("Key"), contents(record.key)),
          fact("Value", contents(record.value)),
        ],
      batch &&
        fact(
          term("Batch"),
          batch.is_marker ? "a marker" : counted(batch.next - batch.base, "offset"),
          bytes(batch.size_bytes),
        ),
    ),
    box("ol.way", rows),
    box("div.legend", note),
  );
}

/**
 * @param {RecordView} data @param {Partition} partition @param {number} offset @param {BatchTrace | undefined} trace
 * @returns {Step[]}
 */
function stepsOf({ broker: leader, log }, { explanation, replicas }, offset, trace) {
  /**
   * @param {string} kind @param {string} title @param {string} text @param {number | null | undefined} micros
   * @param {boolean | null} otherwise
   */
  const step = (kind, title, text, micros, otherwise) => ({
    kind,
    title,
    text,
    micros,
    isDone: typeof micros === "number" || otherwise,
  });
  const copies = explanation.replicas
    .filter(({ broker }) => broker !== leader)
    .map(({ broker, standing }) => {
      const micros = trace?.replicated_us.find(([id]) => id === broker)?.[1];
      // A replica that is out of sync may hold another record at this offset.
      const epochAt = (/** @type {number} */ id) =>
        replicas[id]?.epochs.filter(({ start }) => start <= offset).at(-1)?.epoch;
      const report = replicas[broker];
      const has = report ? report.log_end.offset > offset && epochAt(broker) === epochAt(leader) : null;
      const text =
        standing === "in_sync" || micros !== undefined
          ? "A follower writes it, and tells the leader."
          : "This follower is out of sync, so nothing waits for it.";
      return step(`replica-${broker}`, `Copied to broker ${broker}`, text, micros, trace ? false : has);
    });
  const answer = trace?.is_refused
    ? "Too few replicas are in sync, so the producer gets an error."
    : !trace
      ? "With acks=all the producer is answered after the commit, and with acks=1 after the leader's write."
      : trace.acks_all
        ? "With acks=all, the producer's answer waits for the commit."
        : "With acks=1, the producer's answer waits for no follower. With acks=0 there is none.";
  const fetches = (trace?.fetched_us ?? []).map(([client, micros]) =>
    step(
      "fetched",
      `Fetched by ${client || "a consumer"}`,
      "A consumer gets it, which it can only after the commit.",
      micros,
      true,
    ),
  );
  const steps = [
    step(
      "appended",
      trace ? `Appended on broker ${leader}` : "Appended",
      "The leader checks the batch, and gives the record its offset.",
      trace && 0,
      true,
    ),
    step(
      "written",
      `Written on broker ${leader}`,
      "It is in the log's file, though perhaps not flushed to the disk.",
      trace?.written_us,
      !trace,
    ),
    ...copies,
    step(
      "committed",
      "Committed",
      "Every in-sync replica has it, so the high watermark moves past it.",
      trace?.committed_us,
      !trace && offset < log.high_watermark,
    ),
    {
      ...step(
        "acknowledged",
        trace?.is_refused ? "Refused" : "Acknowledged",
        answer,
        trace?.acknowledged_us,
        trace ? false : null,
      ),
      isBad: trace?.is_refused,
    },
    ...(fetches.length > 0
      ? fetches
      : [
          step(
            "fetched",
            "Fetched",
            "A consumer can get it from the leader after the commit.",
            null,
            trace ? false : null,
          ),
        ]),
  ];
  return steps.sort((a, b) => (a.micros ?? Number.MAX_VALUE) - (b.micros ?? Number.MAX_VALUE));
}
