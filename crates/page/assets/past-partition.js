// Works out one partition at a past frame. Its leader and ISR come from the events, and its logs from a sample.

import { compare, eventsIn, frameOf, samplesAround, stepsUpTo } from "./frames.js";
import { isAbout, partitionKey } from "./timeline.js";
import { shortened } from "./view-parts.js";

/**
 * @typedef {object} PastPartition
 * @property {Partition | null} partition
 * @property {State["reports"]} reports
 * @property {Sample<Partition>} [sample] The sample that the logs come from.
 * @property {boolean} isComplete
 * @property {string | null} absence
 */

/** @param {Timeline} timeline @param {Frame} frame @param {PartitionName} name @returns {PastPartition} */
export function partitionAt(timeline, frame, name) {
  const sequence = frame.order[0];
  const lifetime = lifetimeAround(timeline, sequence, name);
  if (!lifetime) return absent(`${name.topic}/${name.index} does not exist at this moment`);
  const isInLifetime = (/** @type {Entry | undefined} */ entry) =>
    entry !== undefined && (entry.sequence ?? 0) >= lifetime.from && (entry.sequence ?? 0) < lifetime.to;
  /** @type {(Sample<Partition> | undefined)[]} */
  const [sample, later] = samplesAround(timeline, partitionKey(name), frame).map((it) =>
    isInLifetime(it) ? it : undefined,
  );
  const own = stepsUpTo(timeline, frame, (step) => step.detail && isAbout(step, name) && isInLifetime(step));
  const unsampled = own.filter((step) => !sample || compare(frameOf(timeline, step), frameOf(timeline, sample)) > 0);
  const cuts = Object.fromEntries(own.flatMap(({ detail: it }) => (it?.kind === "truncated" ? [[it.broker, it]] : [])));
  const reports = new Map(sample?.reports);

  const isChange = (/** @type {Step} */ step) => step.detail?.kind === "partition" && isAbout(step, name);
  const source = unsampled.findLast(isChange) ?? sample ?? eventsIn(timeline, [sequence, lifetime.to]).find(isChange);
  const known = source ?? later;
  const sets = known && setsIn(known, sequence);
  if (!sets) return absent(name.topic ? `Nothing was recorded of ${name.topic}/${name.index}` : "There is no topic");
  const isComplete = hasEveryEvent(timeline, known.sequence ?? 0, sequence, name.topic);
  const result = { sample, reports, isComplete, absence: null };
  if (sample && unsampled.length === 0) return { ...result, partition: { ...sample.data, cuts } };

  const replicas = { ...sample?.data.replicas };
  let current = sample && setsIn(sample, sequence);
  for (const step of sample ? unsampled : []) {
    if (step.detail?.kind === "partition") current = step.detail.after;
    for (const [broker, report] of logsAfter(step, current ?? sets, reports)) {
      replicas[broker] = report;
      reports.set(broker, { report, heard: step.time });
    }
  }
  // What a replica thought of its role at the time of the sample may no longer hold.
  for (const [broker, { report, heard }] of reports) {
    if (broker !== sets.leader) reports.set(broker, { report: { ...report, leading: null }, heard });
  }
  const explanation = explain(name, sets, reports, sample?.data.explanation, own.slice(-2));
  return { ...result, partition: { explanation, replicas, cuts } };
}

/** This follows the server's `Health::of`. @param {ReplicaSets} sets @returns {Health} */
export function healthOf({ leader, replicas, isr, min_isr, target }) {
  if (leader === null) return "offline";
  if (isr.length < min_isr) return "under_min_isr";
  return replicas.some((id) => !isr.includes(id) && !target?.includes(id)) ? "under_replicated" : "healthy";
}

/** @param {string} absence @returns {PastPartition} */
function absent(absence) {
  return { partition: null, reports: new Map(), isComplete: true, absence };
}

/**
 * Returns the sequence numbers of the partition's creation and deletion, or null if it does not exist at `sequence`.
 * A topic's name may be used again.
 * @param {Timeline} timeline @param {number} sequence @param {PartitionName} name
 */
function lifetimeAround({ events }, sequence, { topic, index }) {
  const creates = (/** @type {Step} */ { detail }) =>
    (detail?.kind === "topic_created" && index < detail.partitions) ||
    (detail?.kind === "partitions_added" && detail.before <= index && index < detail.after);
  const ends = events.filter((it) => it.about?.topic === topic && (creates(it) || it.detail?.kind === "topic_deleted"));
  const previous = ends.findLast((event) => event.sequence <= sequence);
  const next = ends.find((event) => event.sequence > sequence);
  const exists = previous ? creates(previous) : !next || !creates(next);
  return exists ? { from: previous?.sequence ?? 0, to: next?.sequence ?? Infinity } : null;
}

/**
 * Returns the replica sets that a sample or an event gives for the moment of `sequence`.
 * @param {Step | Sample<Partition>} entry @param {number} sequence @returns {ReplicaSets | undefined}
 */
function setsIn(entry, sequence) {
  if (entry.kind !== "sample") {
    const side = (entry.sequence ?? 0) <= sequence ? "after" : "before";
    return entry.detail?.kind === "partition" ? entry.detail[side] : undefined;
  }
  const { leader, leader_epoch, min_isr, replicas } = entry.data.explanation;
  /** @param {Standing[]} standings */
  const brokers = (...standings) => replicas.filter((it) => standings.includes(it.standing)).map((it) => it.broker);
  const [isr, eligible, unverified] = [brokers("leader", "in_sync"), brokers("eligible"), brokers("unverified")];
  return { leader, leader_epoch, min_isr, replicas: replicas.map(({ broker }) => broker), isr, eligible, unverified };
}

/**
 * Whether no event between two sequence numbers has been dropped, or sums up partitions that may be of this topic.
 * @param {Timeline} timeline @param {number} one @param {number} other @param {string} topic
 */
function hasEveryEvent(timeline, one, other, topic) {
  const events = eventsIn(timeline, [Math.min(one, other), Math.max(one, other)]);
  const isSummary = (/** @type {Step} */ { about, detail }) =>
    detail?.kind === "more_partitions" && (about?.topic ?? topic) === topic;
  return events.length === Math.abs(one - other) && !events.some(isSummary);
}

/**
 * Returns the logs whose end a step tells: that of a new leader, of a replica that has cut its tail, and of a follower
 * that has caught up.
 * @param {Step} step @param {ReplicaSets} sets @param {State["reports"]} reports @returns {[number, ReplicaReport][]}
 */
function logsAfter({ detail, caught_up }, sets, reports) {
  /** @param {ReplicaReport} report @param {number} offset @returns {ReplicaReport} */
  const endingAt = (report, offset) => ({ ...report, log_end: { offset } });
  const leader = reports.get(sets.leader ?? -1)?.report;
  if (detail?.kind === "takeover" && leader && leader.leading?.epoch !== detail.epoch) {
    const { broker, epoch, log_end } = detail;
    const epochs = [...leader.epochs.filter(({ start }) => start < log_end), { epoch, start: log_end }];
    return [[broker, { ...endingAt(leader, log_end), epochs, leading: { epoch, lag_limit_ms: 0 } }]];
  }
  // A cut is reported after it was made, and by then the replica may be in sync again.
  if (detail?.kind === "truncated" && !sets.isr.includes(detail.broker)) {
    const own = reports.get(detail.broker)?.report;
    const source = own && own.log_end.offset >= detail.from ? own : leader;
    return source ? [[detail.broker, endingAt(source, detail.from)]] : [];
  }
  if (detail?.kind === "partition" && caught_up && leader && sets.leader !== null) {
    const [follower, end] = caught_up;
    const longer = endingAt(leader, Math.max(end, leader.log_end.offset));
    return [[sets.leader, longer], [follower, endingAt(leader, end)]];
  }
  return [];
}

/**
 * @param {PartitionName} name @param {ReplicaSets} sets @param {State["reports"]} reports
 * @param {Partition["explanation"] | undefined} sampled @param {Step[]} latestSteps
 * @returns {Partition["explanation"]}
 */
function explain({ topic, index }, sets, reports, sampled, latestSteps) {
  const leader = reports.get(sets.leader ?? -1)?.report;
  const watermark = sampled?.high_watermark ?? null;
  const health = healthOf(sets);
  const isLeading = leader?.leading?.epoch === sets.leader_epoch;
  /** @type {[Standing, (number | null)[] | undefined][]} */
  const members = [
    ["leader", [sets.leader]],
    ["in_sync", sets.isr],
    ["eligible", sets.eligible],
    ["unverified", sets.unverified],
  ];
  const replicas = sets.replicas.map((broker) => {
    const [standing] = members.find(([, brokers]) => brokers?.includes(broker)) ?? ["out_of_sync"];
    return { broker, standing, log_end: null, lag: null, evicted_in_ms: null, fault: null, text: "" };
  });
  return {
    topic,
    partition: index,
    health,
    leader: sets.leader,
    leader_epoch: sets.leader_epoch,
    min_isr: sets.min_isr,
    high_watermark: leader && watermark !== null ? Math.min(watermark, leader.log_end.offset) : null,
    last_stable_offset: sampled?.last_stable_offset ?? null,
    transaction: sampled?.transaction ?? null,
    accepts_acks_all: health === "offline" || health === "under_min_isr" ? false : isLeading || null,
    replicas,
    summary: "",
    paragraphs: latestSteps.map(({ subject, change, reason }) => `${subject}: ${shortened(change)}, ${reason}.`),
  };
}
