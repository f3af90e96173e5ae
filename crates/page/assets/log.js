// The Log view: one replica's segments, what retention and compaction will take next, its records and its indexes.

import { box, counted, make, number } from "./dom.js";
import { term } from "./glossary.js";
import * as parts from "./view-parts.js";
import { bytes, choiceButton, clock, duration, fact, offsets, placeIn, prose } from "./view-parts.js";

const COMPACTION_STATES = {
  clean: ["good", "compacted"],
  dirty: ["warning", "to compact"],
  young: ["plain", "too young"],
  unstable: ["plain", "not settled"],
  blocked: ["bad", "held up"],
  active: ["accent", "active"],
};

/** @type {View} */
export const LOG = {
  label: "Log",
  parameters: (state) => parts.partitionParameters(state, state.view.window),
  draw(state) {
    const data = state.viewData.log;
    if (!data || !parts.isShownPartition(state, data)) return parts.missingView(state, data);
    const chosen = parts.offsetIn(data, state.view.window);
    return [segmentsSection(data), recordsSection(data, chosen), indexSection(data.log)];
  },
};

/** @param {LogView} data */
function segmentsSection(data) {
  const { log } = data;
  const cards = log.segments.flatMap((segment, place) => {
    const skipped = segment.number - (log.segments[place - 1]?.number ?? -1) - 1;
    return [skipped > 0 && box("small.skipped", `${number(skipped)} more`), segmentCard(data, segment)];
  });
  const roll =
    `Only the active segment is written to. A new one begins at ${bytes(log.segment_bytes)}, ` +
    `or after ${duration(log.segment_ms)}.`;
  const seen = new Set();
  return box(
    "section.view",
    box("div.heading", box("h3", `${data.topic}/${data.index}`), box("span.badge", `on broker ${data.broker}`)),
    box(
      "dl.facts",
      fact(term("Log start"), number(log.start)),
      fact(term("Log end"), number(log.end)),
      fact(term("Segments"), number(log.segment_count), bytes(log.size_bytes)),
      fact(
        "cleanup.policy",
        [log.compaction && "compact", log.retention && "delete"].filter(Boolean).join(", ") || "none",
      ),
    ),
    box("div.segments", cards),
    box(
      "div.next",
      [roll, retentionText(log), compactionText(log)].map((text) => (text && prose(text, seen)) || null),
    ),
  );
}

/** @param {LogView} data @param {Segment} segment */
function segmentCard(data, segment) {
  const { log } = data;
  const { base, next, size_bytes } = segment;
  const isActive = segment.number === log.segment_count - 1;
  const isExpired = next > base && next <= (log.retention?.next_start ?? 0);
  const [tone, words] = isExpired
    ? ["bad", "deleted next"]
    : isActive
      ? COMPACTION_STATES.active
      : segment.compaction
        ? COMPACTION_STATES[segment.compaction]
        : ["plain", "closed"];
  const title = `${String(base).padStart(20, "0")}.log`;
  return choiceButton(
    `button.segment.${tone}.${isActive ? "active" : ""}`,
    { window: placeIn(data, base) },
    { title, "data-base": base, "aria-current": log.index?.base === base },
    box("strong", next > base ? offsets(base, next) : `${number(base)}–`),
    box("span", bytes(size_bytes)),
    box("small", words),
  );
}

/** @param {LogReport} log */
function retentionText({ retention, segments, start, end, size_bytes, time, high_watermark }) {
  if (!retention) return null;
  const [oldest] = segments;
  const age = time - oldest.newest;
  const isOld = retention.ms !== null && age > retention.ms;
  if (retention.next_start > start) {
    const reason = isOld
      ? `the oldest segment's last record is ${duration(age)} old, and retention.ms is ${duration(retention.ms ?? 0)}`
      : `the log has ${bytes(size_bytes)}, and retention.bytes is ${bytes(retention.bytes ?? 0)}`;
    const when = `It checks every ${duration(retention.check_interval_ms)}.`;
    return `Retention will delete offsets ${offsets(start, retention.next_start)} next, because ${reason}. ${when}`;
  }
  if (retention.ms === null && retention.bytes === null) return "Retention has no limit, so it deletes nothing.";
  if (start === end) return "Retention has nothing to delete.";
  const subject = `offsets ${offsets(Math.max(start, oldest.base), oldest.next)}`;
  if (isOld && oldest.next > high_watermark) return `Retention will delete ${subject} once they are all committed.`;
  const limits = [
    retention.ms !== null && `in ${duration(retention.ms - age)}, when its last record passes retention.ms`,
    retention.bytes !== null && `when the others alone hold ${bytes(retention.bytes)} (retention.bytes)`,
  ];
  const when = limits.filter(Boolean).join(", or ");
  return `Retention deletes whole segments. The one with ${subject} goes first: ${when}.`;
}

/** @param {LogReport} log */
function compactionText({ compaction, segments, start }) {
  if (!compaction) return null;
  const has = (/** @type {Segment["compaction"]} */ state) => segments.some((it) => it.compaction === state);
  const percent = (/** @type {number} */ ratio) => `${Math.round(100 * ratio)}%`;
  const range = `offsets ${offsets(start, compaction.cleanable_end)}`;
  const share = `${percent(compaction.dirty_ratio)} of their bytes are new to the cleaner`;
  const needed = `min.cleanable.dirty.ratio asks for ${percent(compaction.min_dirty_ratio)}`;
  const rule = "Compaction keeps each key's last record.";
  if (!compaction.is_enabled) return "Compaction is off on this broker, by log.cleaner.enable.";
  if (has("blocked")) return "Compaction waits until the log's damage has been repaired.";
  if (compaction.is_due && compaction.dirty_ratio === 0)
    return `${rule} It will take ${range} next, for old tombstones.`;
  if (compaction.is_due) return `${rule} It will take ${range} next: ${share}, and ${needed}.`;
  if (compaction.dirty_ratio > 0) return `${rule} It waits with ${range}: only ${share}, and ${needed}.`;
  if (has("young")) {
    return `${rule} It waits until records are ${duration(compaction.min_lag_ms)} old (min.compaction.lag.ms).`;
  }
  if (has("unstable")) return `${rule} It waits for records that are not committed, or whose transaction is open.`;
  return `${rule} It has nothing to do until the active segment is closed.`;
}

/** @param {LogView} data @param {number | null} chosen */
function recordsSection(data, chosen) {
  const { log, window } = data;
  if (!window) return box("section.view", box("h2", "Records"), box("p.none", "The log's files cannot be read now."));
  const items = parts.itemsOf(window);
  const colours = parts.keyColours(window.records.map(({ key }) => key));
  const nextStart = log.retention?.next_start ?? 0;
  const goes = (/** @type {LogItem} */ { to, record }) => to <= nextStart || Boolean(record?.is_removable);
  const bases = new Set(log.segments.map(({ base }) => base));
  /** @param {LogItem} item @param {boolean} isNow */
  const cell = (item, isNow) => {
    const { from, to, record } = item;
    const styles = [colours(record?.key), goes(item) && "goes", record?.is_tombstone && "tombstone"];
    styles.push(from >= log.high_watermark && "pending", bases.has(from) && "first");
    const selector = `${isNow ? "button" : "span"}.cell.${styles.filter(Boolean).join(".")}`;
    const text = !record ? "batch" : record.standing.kind === "marker" ? "marker" : (record.key ?? "no key");
    const title = `Offset ${offsets(from, to)}${record ? `: ${parts.recordText(record)}. ${fate(record, data)}` : ""}`;
    const children = [box("small", offsets(from, to)), box("span", record?.is_tombstone && "∅ ", text)];
    const attributes = { title, "aria-label": isNow && title, "data-offset": from };
    if (!isNow) return make(selector, attributes, children);
    return choiceButton(selector, { name: "record", record: placeIn(data, from) }, attributes, children);
  };
  /** @param {LogItem[]} kept @param {boolean} isNow */
  const row = (kept, isNow) => {
    /** @param {number} from @param {number} to */
    const gap = (from, to) =>
      to > from && box("span.cell.gap", box("small", offsets(from, to)), box("span", "removed"));
    const cells = kept.flatMap((item, place) => [
      gap(kept[place - 1]?.to ?? window.from, item.from),
      cell(item, isNow),
    ]);
    return box(`div.record-cells.${isNow ? "now" : "after"}`, cells, gap(kept.at(-1)?.to ?? window.from, window.to));
  };
  const kept = items.filter((item) => !goes(item));
  const size = (/** @type {LogItem[]} */ list) => {
    const count = list.filter(({ record }) => record).length;
    return data.shows_records ? counted(count, "record") : `${list.length} ${list.length === 1 ? "batch" : "batches"}`;
  };
  const paging = (window.from > log.start || window.to < log.end || chosen !== null) && [
    choiceButton("button", { window: placeIn(data, log.start) }, { disabled: window.from <= log.start }, "Oldest"),
    choiceButton("button", { window: placeIn(data, window.to) }, { disabled: window.to >= log.end }, "Later"),
    choiceButton("button", { window: null }, { disabled: chosen === null }, "Newest"),
  ];
  const legend = [
    kept.length < items.length && box("span", box("s", "key"), " will be removed"),
    window.records.some((it) => it.is_tombstone) && box("span", "∅ a ", term("tombstone"), ", which deletes its key"),
    items.some(({ from }) => from >= log.high_watermark) && box("span", "dotted: ", term("not committed")),
    box("span", "┃ a segment begins"),
    !data.shows_records && box("span", "This page shows no keys or values."),
    data.shows_records &&
      log.compaction &&
      !window.is_complete &&
      box("span", "Later records may replace more of these."),
  ];
  return box(
    "section.view",
    box("h2", `Now: ${size(items)}`, box("span.paging", paging)),
    window.to > window.from ? row(items, true) : box("p.none", "The log is empty."),
    kept.length < items.length && [box("h2.later", `After cleaning: ${size(kept)}`), row(kept, false)],
    box("div.legend", legend),
  );
}

/** @param {LogRecord} record @param {LogView} data */
function fate({ offset, standing, is_removable, is_tombstone, expires }, { log, window }) {
  if (offset < (log.retention?.next_start ?? 0)) return "Retention deletes it with its segment.";
  if (!log.compaction) return "";
  const when = is_removable ? "cleaning" : "a later cleaning";
  if (standing.kind === "replaced") return `Offset ${number(standing.by)} has the same key, so ${when} removes it.`;
  if (standing.kind === "keyless") return `It has no key, so ${when} removes it.`;
  if (standing.kind === "aborted") return `Its transaction was aborted, so ${when} removes it.`;
  if (standing.kind !== "latest") return "";
  if (!is_tombstone) return window?.is_complete ? "It is the last of its key, so it stays." : "";
  if (is_removable) return "This tombstone has been kept for long enough, so the next cleaning removes it.";
  const time = expires === null ? `${duration(log.compaction.delete_retention_ms)} after its first cleaning` : "";
  return `This tombstone stays for ${time || `another ${duration(Math.max(0, (expires ?? 0) - log.time))}`}.`;
}

/** @param {LogReport} log */
function indexSection({ index }) {
  if (!index) return null;
  /** @param {string} name @param {string[]} entries @param {number} count */
  const line = (name, entries, count) =>
    box(
      "div.index-line",
      box("code", name),
      box(
        "div",
        entries.map((entry) => box("span.entry", entry)),
        count === 0
          ? box("small", "no entry yet")
          : count > entries.length && box("small", `${number(count - entries.length)} more`),
      ),
    );
  const places = index.offsets.map(([offset, position]) => `${number(offset)} → byte ${number(position)}`);
  const times = index.times.map(([time, offset]) => `${clock(time)} → ${number(offset)}`);
  const text =
    `An index gets an entry about every ${bytes(index.interval_bytes)}. ` +
    "A read jumps to the last entry before the offset or time that it wants, and scans from there.";
  return box(
    "section.view.indexes",
    box("h2", `Indexes of the segment at ${number(index.base)}`),
    line("by offset", places, index.offset_count),
    line("by time", times, index.time_count),
    prose(text),
  );
}
