// What the page remembers of the past: the cluster's events, notes of what was done to it, and samples of the rest.

/** Beyond these limits, the oldest are dropped. The samples are measured in characters of JSON. */
const MOST_EVENTS = 20_000;
const MOST_NOTES = 16_000;
const MOST_SAMPLE_SIZE = 16 << 20;

/** @param {string | null} clusterId @returns {Timeline} */
export function newTimeline(clusterId) {
  return { clusterId, events: [], notes: new Map(), samples: [], samplesByKey: new Map(), sampleSize: 0, arrivals: 0 };
}

/** @param {Recording} recording */
export function recordedTimeline({ changes, samples, notes }) {
  const timeline = newTimeline(null);
  addEvents(timeline, changes);
  for (const [key, ofKey] of Object.entries(samples)) {
    for (const { time, until, sequence, data } of ofKey) addSample(timeline, key, time, sequence, data).until = until;
  }
  notes.forEach((note, place) => addNote(timeline, note, `${place}`));
  return timeline;
}

/** @param {Timeline} timeline @param {Picture} picture */
export function addPicture(timeline, picture) {
  const { time, is_consistent, partition, partitions, changes, ...cluster } = picture;
  addEvents(timeline, changes);
  addSample(timeline, "cluster", time, cluster.sequence, { ...cluster, events: undefined });
  if (!partition || !is_consistent) return;
  const { topic, partition: index } = partition.explanation;
  addSample(timeline, partitionKey({ topic, index }), time, cluster.sequence, partition);
  const listing = partitions && { tally: partitions.tally, partitions: partitions.partitions };
  if (listing) addSample(timeline, `partitions ${topic}`, time, cluster.sequence, listing);
}

/** @param {Timeline} timeline @param {Lab} lab */
export function addLab(timeline, { time, cluster, faults, past_faults }) {
  addSample(timeline, "lab", time, null, { cluster, faults });
  for (const note of past_faults) addNote(timeline, note, `${note.time} ${note.subject} ${note.text}`);
}

/**
 * A sample that repeats the last one of its subject only prolongs that.
 * @param {Timeline} timeline @param {string} key @param {number} time @param {number | null} sequence
 * @param {unknown} data @returns {Sample}
 */
export function addSample(timeline, key, time, sequence, data) {
  const ofKey = timeline.samplesByKey.get(key) ?? [];
  const [last, json] = [ofKey.at(-1), JSON.stringify(data)];
  // A broker that is cut off has older metadata, which would take the timeline backwards.
  if (last && (sequence ?? 0) < (last.sequence ?? 0)) return last;
  if (last?.sequence === sequence && last.size === json.length && JSON.stringify(last.data) === json) {
    last.until = time;
    return last;
  }
  /** @type {Sample} */
  const sample = { kind: "sample", key, time, until: time, sequence, data, size: json.length };
  if (key.startsWith("partition ")) {
    sample.reports = lastReports(sample, last);
    addTakeover(timeline, sample);
  }
  ofKey.push(sample);
  timeline.samplesByKey.set(key, ofKey);
  timeline.samples.push(sample);
  timeline.sampleSize += sample.size;
  while (timeline.sampleSize > MOST_SAMPLE_SIZE) dropOldestSample(timeline);
  return sample;
}

/** @param {PartitionName} partition */
export function partitionKey({ topic, index }) {
  return `partition ${topic}/${index}`;
}

/** @param {EventLine} step @param {PartitionName} name */
export function isAbout({ partition }, { topic, index }) {
  return partition?.[0] === topic && partition[1] === index;
}

/** Returns the sequence number of the last event before this time. @param {Timeline} timeline @param {number} time */
export function sequenceBefore({ events }, time) {
  const count = countWhile(events, (event) => event.time < time);
  return events[count - 1]?.sequence ?? (events[0]?.sequence ?? 1) - 1;
}

/**
 * Counts the items that pass a test, by binary search. They must all come before those that fail it.
 * @template Item @param {Item[]} items @param {(item: Item) => boolean} test
 */
export function countWhile(items, test) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (test(items[middle])) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** @param {Timeline} timeline @param {RecordedChange[]} changes */
function addEvents({ events }, changes) {
  for (const change of changes) {
    if (change.sequence > (events.at(-1)?.sequence ?? 0)) events.push({ ...change, kind: "event", arrival: 0 });
  }
  events.splice(0, events.length - MOST_EVENTS);
}

/** @param {Timeline} timeline @param {Note} note @param {string} key */
function addNote(timeline, { text, ...note }, key) {
  addStep(timeline, key, { ...note, sequence: null, partition: null, change: text, reason: "" });
}

/** @param {Timeline} timeline @param {string} key @param {Omit<Step, "arrival">} step */
function addStep(timeline, key, step) {
  const { notes } = timeline;
  if (notes.has(key)) return;
  timeline.arrivals += 1;
  notes.set(key, { ...step, arrival: timeline.arrivals });
  if (notes.size > MOST_NOTES) notes.delete(notes.keys().next().value ?? key);
}

/**
 * Adds the moment at which the sample's leader began to lead, which that broker has noted, behind its election.
 * @param {Timeline} timeline @param {Sample<Partition>} sample
 */
function addTakeover(timeline, { key: subject, sequence: sampled, data: { explanation, replicas } }) {
  const { topic, partition: index, leader: broker, leader_epoch: epoch } = explanation;
  const leading = replicas[broker ?? -1]?.leading;
  if (broker === null || leading?.epoch !== epoch || !leading.takeover) return;
  const { time, log_end } = leading.takeover;
  const key = `${subject} ${epoch} ${time}`;
  if (timeline.notes.has(key)) return;
  const own = timeline.events.filter((event) => isAbout(event, { topic, index }) && event.sequence <= (sampled ?? 0));
  const election = own.findLast(({ detail }) => detail?.kind === "partition" && detail.before.leader_epoch !== epoch);
  if (election?.detail?.kind !== "partition") return;
  const { before, after } = election.detail;
  if (after.leader_epoch !== epoch || before.leader === broker) return;
  // The partition's next event needs this leader, so the takeover lies between the two whatever its clock says.
  const limit = (own[own.indexOf(election) + 1]?.sequence ?? (sampled ?? 0) + 1) - 1;
  addStep(timeline, key, {
    kind: "takeover",
    sequence: Math.min(Math.max(election.sequence, sequenceBefore(timeline, time + 1)), limit),
    time,
    subject: `${topic}/${index}`,
    partition: [topic, index],
    change: `broker ${broker} takes over in epoch ${epoch}, at offset ${log_end}`,
    reason: "because it has learnt of its election",
    tone: "election",
    detail: { kind: "takeover", broker, epoch, log_end },
  });
}

/** @param {Sample<Partition>} sample @param {Sample<Partition> | undefined} previous */
function lastReports({ time, data }, previous) {
  const reports = new Map(previous?.reports);
  for (const [broker, report] of Object.entries(previous?.data.replicas ?? {})) {
    if (report && previous) reports.set(Number(broker), { report, heard: previous.until });
  }
  for (const [broker, report] of Object.entries(data.replicas)) {
    if (report) reports.set(Number(broker), { report, heard: time });
  }
  return reports;
}

/** @param {Timeline} timeline */
function dropOldestSample(timeline) {
  const [{ key, size }] = timeline.samples.splice(0, 1);
  const ofKey = timeline.samplesByKey.get(key);
  ofKey?.shift();
  if (ofKey?.length === 0) timeline.samplesByKey.delete(key);
  timeline.sampleSize -= size;
}
