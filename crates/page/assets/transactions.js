// How transactions look in a log: their records, their markers, and the words for both.

import { box } from "./dom.js";

/** The class, the words, and the sign of each kind of span. */
const KINDS = {
  committed: ["committed", "committed", ""],
  open: ["open", "still open", ""],
  aborted: ["aborted", "aborted", ""],
  commit_marker: ["commit-marker", "commit marker", "✓"],
  abort_marker: ["abort-marker", "abort marker", "✕"],
};

/** What transactions make of one offset, if anything. @param {TransactionSpan[]} spans @param {number} offset */
export function transactionAt(spans, offset) {
  const span = spans.find(({ from, to }) => from <= offset && offset < to);
  if (!span) return null;
  const [style, words, sign] = KINDS[span.kind];
  return { style, words, sign, producer: span.producer_id };
}

export function transactionLegend() {
  const keys = Object.values(KINDS).map(([style, words, sign]) => box("span", box(`i.${style}`, sign), words));
  const lesson =
    "A marker ends a transaction, and takes an offset of its own. A read_committed consumer skips aborted records, " +
    "and stops at the last stable offset, where the oldest open transaction begins.";
  return box("div.legend.transactions", box("strong", "Transactions"), keys, box("p", lesson));
}
