// The Producer view: how a topic's latest records went to its partitions, and where other partitioners would put them.

import { box, counted, make, number } from "./dom.js";
import { term } from "./glossary.js";
import { bytes, choiceButton, itemsOf, keyColours, liveBroker, missingView, offsets, prose } from "./view-parts.js";

/** @typedef {{ key: string, hashes: KeyHashes }} Keyed */
/** @typedef {LogRecord & { partition: number }} Placed */
/** @typedef {{ name: keyof KeyHashes, fits: boolean }} Hash */
/** @typedef {ReturnType<typeof keyColours>} Colours */

const ROW_HEIGHT = 38;
const KEY_HEIGHT = 22;
const MOST_KEYS = 8;
const KEY_LETTERS = 10;
const COMPARED_RECORDS = 12;
/** In the comparison, the producer sends whatever it has after this many records. */
const RECORDS_PER_SEND = 4;
const MOST_COMPARED_PARTITIONS = 8;
const MOST_ADDED = 9;
const MOST_MOVES = 12;

/** @type {View} */
export const PRODUCER = {
  label: "Producer",
  parameters(state) {
    const [shown, broker] = [state.picture?.partition?.explanation, liveBroker(state)];
    return shown && broker !== undefined ? { topic: shown.topic, index: shown.partition, broker } : null;
  },
  draw(state) {
    const data = state.viewData.producer;
    if (!data || data.topic !== state.picture?.partition?.explanation.topic) return missingView(state, data);
    const records = data.partitions
      .flatMap(({ index, window }) => (window?.records ?? []).map((record) => ({ ...record, partition: index })))
      .filter(({ standing }) => standing.kind !== "marker")
      .sort((a, b) => a.time - b.time || a.offset - b.offset);
    const own = records.flatMap(({ key, key_hashes: hashes }) => (key !== null && hashes ? { key, hashes } : []));
    const examples = data.examples.map(([key, hashes]) => ({ key, hashes }));
    const keyed = own.length > 0 ? own : [...examples, ...examples];
    const hash = hashOf(records, data.partition_count);
    const colours = keyColours([...records, ...keyed].map(({ key }) => key));
    return [
      flowSection(data, records, hash, colours),
      box(
        "section.view",
        comparison(data, keyed.slice(-COMPARED_RECORDS), own.length > 0, hash, colours),
        moves(data.partition_count, state.view.added ?? 1, keyed, hash, colours),
      ),
    ];
  },
};

/**
 * Finds the hash that explains where the most records are.
 * @param {Placed[]} records @param {number} count @returns {Hash}
 */
function hashOf(records, count) {
  /** @param {keyof KeyHashes} name */
  const misses = (name) => records.filter((it) => it.key_hashes && it.key_hashes[name] % count !== it.partition).length;
  const name = misses("crc32") < misses("murmur2") ? "crc32" : "murmur2";
  return { name, fits: misses(name) === 0 };
}

/** @param {ProducerView} data @param {Placed[]} records @param {Hash} hash @param {Colours} colours */
function flowSection(data, records, hash, colours) {
  const { topic, partition_count: count, partitions } = data;
  const keys = [...new Set(records.map(({ key }) => key).reverse())].slice(0, MOST_KEYS).sort();
  const height = Math.max(partitions.length * ROW_HEIGHT, keys.length * KEY_HEIGHT);
  const routes = keys.map((key, place) => {
    const y = (height * (place + 0.5)) / keys.length;
    const ofKey = records.filter((record) => record.key === key);
    const targets = [...new Set(ofKey.map(({ partition }) => partition))];
    const hashed = ofKey[0].key_hashes?.[hash.name];
    const label = key === null ? "no key" : key.length > KEY_LETTERS ? `${key.slice(0, KEY_LETTERS - 1)}…` : key;
    const lines = targets.map((target) => {
      const y2 = (height * (target - partitions[0].index + 0.5)) / partitions.length;
      const isStray = hashed !== undefined && hashed % count !== target;
      return make(`line.${isStray || key === null ? "stray" : ""}`, { x1: 204, y1: y, x2: 250, y2 });
    });
    return make(
      `g.${colours(key)}`,
      { "data-partitions": targets.sort((a, b) => a - b).join(" ") },
      box("title", key ?? "no key"),
      make("rect", { y: y - 9, width: 76, height: 18, rx: 4 }),
      make("text.key", { x: 38, y: y + 4 }, label),
      make(
        "text.sum",
        { x: 198, y: y + 4 },
        hashed === undefined ? "any partition" : `${hashed} % ${count} = ${hashed % count}`,
      ),
      lines,
    );
  });
  const rows = partitions.map((partition) => partitionRow(partition, colours));
  const listed =
    partitions.length < count && `showing ${offsets(partitions[0].index, partitions[0].index + rows.length)}`;
  return box(
    "section.view",
    box(
      "div.heading",
      box("h3", topic),
      box("span.badge", counted(count, "partition")),
      listed && box("small", listed),
    ),
    prose(flowText(data, records, hash)),
    box(
      `div.flow.${keys.length > 0 ? "" : "keyless"}`,
      keys.length > 0 && [
        box("div.captions", box("small", term("key", "Key")), box("small", term("partitioner", "Partitioner"))),
      ],
      box(
        "div.captions",
        box("small", term("partition", "Partition")),
        box("small", "its latest ", term("batches"), ", newest on the right"),
      ),
      keys.length > 0 && make("svg.routes", { width: 250, height }, routes),
      box("div.partition-rows", rows),
    ),
  );
}

/** @param {ProducerView} data @param {Placed[]} records @param {Hash} hash */
function flowText({ shows_records, partition_count: count }, records, hash) {
  const start =
    "A producer picks a partition for each record, and sends the records of one partition together, in a batch.";
  if (!shows_records) return `${start} This page shows no keys or values, only the batches that have arrived.`;
  if (records.length === 0) return `${start} Nothing has been written yet.`;
  if (records.every(({ key }) => key === null)) return `${start} These records have no key, so any partition will do.`;
  if (count === 1) return `${start} This topic has one partition, so every key goes there.`;
  if (!hash.fits) {
    const causes = "partitions were added since, or the producer chose otherwise";
    return `${start} A dashed line leads where the key's hash does not: ${causes}.`;
  }
  const clients = hash.name === "crc32" ? "CRC-32, as in librdkafka" : "murmur2, as in Java's client";
  return `${start} Here the hash of the key decides (${clients}), so one key always goes to one partition.`;
}

/** @param {ProducerView["partitions"][0]} partition @param {Colours} colours */
function partitionRow({ index, leader, end, window }, colours) {
  const items = itemsOf(window);
  const batches = (window?.batches ?? []).map(({ base, next, size_bytes, is_marker }) => {
    const inside = items.filter(({ from }) => base <= from && from < next);
    const chips = inside.map(({ from, to, record }) => {
      if (is_marker) return box("span.chip.epoch-unknown", "marker");
      if (!record) return box("span.chip.epoch-unknown", offsets(from, to));
      return make(`span.chip.${colours(record.key)}`, { "data-offset": from }, record.key ?? number(from));
    });
    const title = `A batch of ${bytes(size_bytes)}, at ${offsets(base, next)}`;
    return make("span.batch", { title, "data-base": base }, (inside[0]?.from ?? base) > base && "…", chips);
  });
  const absence = leader === null ? "no leader" : !window ? "its leader does not answer" : "empty";
  return make(
    "div.partition-row",
    { "data-partition": index },
    box("strong", index),
    box("div.batches", box("div", batches.length > 0 ? batches : box("small", absence))),
    box("small", end !== null && `end ${number(end)}`),
  );
}

/**
 * @param {ProducerView} data @param {Keyed[]} records @param {boolean} areOwn @param {Hash} hash
 * @param {Colours} colours
 */
function comparison({ partition_count }, records, areOwn, hash, colours) {
  const count = partition_count === 1 ? 3 : Math.min(partition_count, MOST_COMPARED_PARTITIONS);
  const send = (/** @type {number} */ place) => Math.floor(place / RECORDS_PER_SEND);
  /** @type {[name: string, rule: string, choose: (record: Keyed, place: number) => number][]} */
  const partitioners = [
    ["Hash", "by the key", ({ hashes }) => hashes[hash.name] % count],
    ["Sticky", "one batch at a time", (_, place) => send(place) % count],
    ["Round-robin", "each in turn", (_, place) => place % count],
  ];
  const lanes = partitioners.map(([name, rule, choose]) => {
    const placed = records.map((record, place) => ({ key: record.key, to: choose(record, place), send: send(place) }));
    const rows = Array.from({ length: count }, (_, index) => {
      const here = placed.filter(({ to }) => to === index);
      const batches = [...new Set(here.map((it) => it.send))].map((sent) =>
        box(
          "span.batch",
          here.filter((it) => it.send === sent).map(({ key }) => keyChip(key, colours)),
        ),
      );
      return make("div.lane-row", { "data-partition": index }, box("small", index), box("div", batches));
    });
    const batchCount = new Set(placed.map((it) => `${it.to} ${it.send}`)).size;
    const split = new Set(
      placed.filter((a) => placed.some((b) => a.key === b.key && a.to !== b.to)).map((it) => it.key),
    );
    const order =
      name === "Hash"
        ? box("small.good", "✓ each key stays in order")
        : box("small.warning", split.size > 0 ? `✕ splits ${counted(split.size, "key")}` : "✕ may split a key");
    const outcome = box("div.outcome", box("small", `${batchCount} ${batchCount === 1 ? "batch" : "batches"}`), order);
    return make(
      "div.lane",
      { "data-partitioner": name },
      box("div", box("strong", term(name)), " ", box("small", rule)),
      rows,
      outcome,
    );
  });
  const subject = areOwn ? `the last ${counted(records.length, "record")} with a key` : "records with example keys";
  const sending = `if it sent after every ${RECORDS_PER_SEND} records`;
  const text = `Where each would put ${subject}, in ${count} partitions, ${sending}.`;
  return [box("h2", "Three partitioners"), box("p.prose", text), box("div.lanes", lanes)];
}

/** @param {number} count @param {number} added @param {Keyed[]} records @param {Hash} hash @param {Colours} colours */
function moves(count, added, records, hash, colours) {
  const keys = [...new Map(records.map(({ key, hashes }) => [key, hashes[hash.name]]))].slice(-MOST_MOVES).sort();
  const places = keys.map(([key, hashed]) => ({ key, before: hashed % count, after: hashed % (count + added) }));
  const moved = places.filter(({ before, after }) => before !== after).length;
  const chips = places.map(({ key, before, after }) =>
    make(
      `span.move.${before === after ? "" : "moved"}`,
      { "data-after": after },
      keyChip(key, colours),
      before === after ? `stays in ${before}` : `${before} → ${after}`,
    ),
  );
  const stepper = box(
    "span.pair",
    choiceButton("button", { added: added - 1 }, { "aria-label": "Add fewer partitions", disabled: added <= 1 }, "−"),
    choiceButton(
      "button",
      { added: added + 1 },
      { "aria-label": "Add more partitions", disabled: added >= MOST_ADDED },
      "+",
    ),
  );
  const text =
    `${moved} of ${counted(keys.length, "key")} would move. ` +
    "Old records stay where they are, so a key that moves can be read out of order.";
  const title = box("h2.later", `If it had ${count + added} partitions, not ${count}`, stepper);
  return [title, box("div.moves", chips), box("p.prose", text)];
}

/** @param {string} key @param {Colours} colours */
function keyChip(key, colours) {
  return make(`span.chip.${colours(key)}`, { title: key }, key);
}
