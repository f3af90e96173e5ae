// Works out the state of a past frame, for the same panels to draw as draw the live one.
//
// It starts from the last sample before the frame, and applies the events in between. Before the first sample, it
// starts from that one, and takes the events back.

import { compare, eventsIn, frameOf, samplesAround, shownPartition, stepsUpTo } from "./frames.js";
import { shownGroup } from "./group.js";
import { healthOf, partitionAt } from "./past-partition.js";
import { isAbout } from "./timeline.js";
import { viewKey } from "./views.js";

/** @typedef {"before" | "after"} Side */

const LISTED_STEPS = 60;
const NO_PARTITIONS = { partitions: 0, under_replicated: 0, under_min_isr: 0, offline: 0 };

/** @param {State} state @param {Frame} frame @returns {State} */
export function pastState(state, frame) {
  const { timeline, allEvents, view } = state;
  const shown = shownPartition(state);
  const cluster = clusterAt(timeline, frame);
  const { partition, sample, reports, isComplete, absence } = partitionAt(timeline, frame, shown);
  const key = viewKey(state, shown);
  const [viewSample] = key ? samplesAround(timeline, key, frame) : [];
  const inView = key ? viewSample : sample;
  const steps = stepsUpTo(timeline, frame, (step) => allEvents || !step.partition || isAbout(step, shown));
  const topics = cluster?.topics.filter(({ name }) => name.includes(state.selection.search)) ?? [];
  return {
    ...state,
    picture: cluster && {
      ...cluster,
      time: frame.entry.time,
      is_consistent: true,
      topics,
      matching: topics.length < cluster.topics.length ? topics.length : cluster.matching,
      partition,
      partitions: listingAt(timeline, frame, shown.topic),
      events: steps.filter(({ kind }) => kind !== "chapter").slice(-LISTED_STEPS).reverse(),
      changes: [],
    },
    heard: frame.entry.time,
    trouble: null,
    reports,
    lab: labAt(timeline, frame),
    records: [],
    openNode: null,
    view: { ...view, group: shownGroup(state) },
    viewData: { [view.name]: viewSample?.data },
    past: {
      frame,
      sampleAge: inView ? Math.max(0, frame.entry.time - inView.until) : null,
      hasLogs: Boolean(sample),
      isComplete,
      absence,
      chapter: steps.findLast(({ kind }) => kind === "chapter") ?? null,
    },
  };
}

/**
 * Returns a copy of the nearest sample's data, the events that lead from it to the frame, and their side to take.
 * @param {Timeline} timeline @param {string} key @param {Frame} frame
 * @returns {{ data: any, events: Step[], side: Side } | null}
 */
function wayFromSample(timeline, key, frame) {
  const [earlier, later] = samplesAround(timeline, key, frame);
  const sample = earlier ?? later;
  if (!sample) return null;
  const [sampled, wanted, data] = [sample.sequence ?? 0, frame.order[0], structuredClone(sample.data)];
  if (earlier) return { data, events: eventsIn(timeline, [sampled, wanted]), side: "after" };
  return { data, events: eventsIn(timeline, [wanted, sampled]).reverse(), side: "before" };
}

/** @param {Timeline} timeline @param {Frame} frame */
function clusterAt(timeline, frame) {
  const way = wayFromSample(timeline, "cluster", frame);
  if (!way) return null;
  /** @type {ClusterPicture} */
  const cluster = way.data;
  // What was only seen later says nothing about this frame.
  if (way.side === "before") {
    cluster.brokers = cluster.brokers.map((broker) => ({ ...broker, answers: true, suspicions: [], reason: "" }));
    // The voters are polled in the background, so the first sample may lack them.
    const known = timeline.samplesByKey.get("cluster")?.find(({ data }) => data.voters.length > 0);
    cluster.voters = known?.data.voters ?? [];
    cluster.voters = cluster.voters.map(({ id }) => ({ id, heard: null }));
    Object.assign(cluster, { quorum: true, groups: [], group_count: 0, groups_stale: false });
  }
  for (const event of way.events) {
    changeBrokers(cluster, event, way.side);
    changeTopics(cluster, event, way.side);
  }
  const isElection = (/** @type {Step} */ { detail }) => detail?.kind === "controller_active";
  if (way.events.some(isElection)) {
    const { about, detail } = stepsUpTo(timeline, frame, isElection).at(-1) ?? {};
    cluster.controller = detail?.kind === "controller_active" ? [about?.id ?? -1, detail.term] : null;
    cluster.quorum = true;
  }
  return cluster;
}

/** @param {ClusterPicture} cluster @param {Step} event @param {Side} side */
function changeBrokers(cluster, { about, detail, reason, caught_up }, side) {
  const replicating = detail?.kind === "truncated" ? detail.broker : caught_up?.[0];
  cluster.brokers.forEach((broker) => (broker.answers ||= broker.id === replicating));
  if (about?.kind !== "broker" || about.id === undefined) return;
  const others = cluster.brokers.filter(({ id }) => id !== about.id);
  const broker = cluster.brokers.find(({ id }) => id === about.id);
  if (detail?.kind === "broker_state" && broker) {
    broker.state = detail[side];
    broker.reason = side === "after" ? reason : "";
    broker.answers ||= broker.state === "active";
  } else if (detail?.kind === "registered" && side === "after") {
    others.push({ id: about.id, state: "fenced", reason, answers: true, suspicions: [] });
    cluster.brokers = others.sort((one, other) => one.id - other.id);
  } else if (detail?.kind === "unregistered" && side === "after") {
    cluster.brokers = others;
  }
}

/** @param {ClusterPicture} cluster @param {Step} event @param {Side} side */
function changeTopics(cluster, { about, detail }, side) {
  const name = about?.topic;
  if (name === undefined || !detail) return;
  const topic = cluster.topics.find((other) => other.name === name);
  const tallies = topic ? [cluster.tally, topic.tally] : [cluster.tally];
  if (detail.kind === "partition") {
    tallies.forEach((tally) => recount(tally, detail, side));
  } else if (detail.kind === "partitions_added") {
    tallies.forEach((tally) => (tally.partitions += (detail.after - detail.before) * (side === "after" ? 1 : -1)));
  } else if (detail.kind === "topic_created" && side === "after") {
    cluster.topics.push({ name, tally: { ...NO_PARTITIONS, partitions: detail.partitions } });
    cluster.tally.partitions += detail.partitions;
    cluster.matching += 1;
  } else if (topic && detail.kind === (side === "after" ? "topic_deleted" : "topic_created")) {
    const counts = /** @type {(keyof Tally)[]} */ (Object.keys(NO_PARTITIONS));
    counts.forEach((count) => (cluster.tally[count] -= topic.tally[count]));
    cluster.topics = cluster.topics.filter((other) => other !== topic);
    cluster.matching -= 1;
  }
}

/** @param {Tally} tally @param {Record<Side, ReplicaSets>} change @param {Side} side */
function recount(tally, change, side) {
  const [left, entered] = [change[side === "after" ? "before" : "after"], change[side]].map(healthOf);
  if (left !== "healthy") tally[left] = Math.max(0, tally[left] - 1);
  if (entered !== "healthy") tally[entered] += 1;
}

/** @param {Timeline} timeline @param {Frame} frame @param {string} topic */
function listingAt(timeline, frame, topic) {
  const way = wayFromSample(timeline, `partitions ${topic}`, frame);
  if (!way) return null;
  /** @type {NonNullable<Picture["partitions"]>} */
  const listing = way.data;
  for (const { about, partition, detail } of way.events.filter((event) => event.about?.topic === topic)) {
    const cell = listing.partitions.find(({ index }) => about?.kind === "partition" && index === partition?.[1]);
    if (detail?.kind === "partition" && cell) {
      Object.assign(cell, { health: healthOf(detail[way.side]), leader: detail[way.side].leader });
    } else if (detail?.kind === "partitions_added" && way.side === "before") {
      listing.tally.partitions = detail.before;
      listing.partitions = listing.partitions.filter(({ index }) => index < detail.before);
    }
  }
  return listing;
}

/** @param {Timeline} timeline @param {Frame} frame @returns {Lab | null} */
function labAt(timeline, frame) {
  const [sample] = samplesAround(timeline, "lab", frame);
  if (!sample) return null;
  /** @type {Lab} */
  const lab = { ...structuredClone(sample.data), time: sample.time, past_faults: [], lesson: null, demo: null };
  // A broker that has registered or been unfenced since the sample must be running.
  const sampled = frameOf(timeline, { ...sample, time: sample.until });
  const events = compare(sampled, frame) < 0 ? eventsIn(timeline, [sampled.order[0], frame.order[0]]) : [];
  for (const { about, detail } of events) {
    const isAlive = detail?.kind === "registered" || (detail?.kind === "broker_state" && detail.after === "active");
    const node = lab.cluster.nodes.find(({ id }) => isAlive && id === about?.id);
    if (node) node.state = "running";
  }
  return lab;
}
