// The JSON under /page/, as far as the scripts read it. It comes from src/picture.rs, and from the lab's server.

type Health = "healthy" | "under_replicated" | "under_min_isr" | "offline";
type Standing = "leader" | "in_sync" | "eligible" | "unverified" | "out_of_sync";

interface Tally {
  partitions: number;
  under_replicated: number;
  under_min_isr: number;
  offline: number;
}

interface Picture {
  time: number;
  sequence: number;
  is_consistent: boolean;
  changes: RecordedChange[];
  cluster_id: string | null;
  brokers: {
    id: number;
    state: "fenced" | "active" | "stopping";
    reason: string;
    answers: boolean;
    suspicions: string[];
  }[];
  controller: [id: number, term: number] | null;
  voters: { id: number; heard: boolean | null }[];
  quorum: boolean | null;
  tally: Tally;
  matching: number;
  topics: { name: string; tally: Tally }[];
  partitions: { tally: Tally; partitions: { index: number; health: Health; leader: number | null }[] } | null;
  partition: Partition | null;
  events: EventLine[];
  groups: { id: string; state: string | null; members: number | null; lag: number | null }[];
  group_count: number;
  groups_stale: boolean;
}

interface Partition {
  explanation: {
    topic: string;
    partition: number;
    health: Health;
    leader: number | null;
    leader_epoch: number;
    min_isr: number;
    high_watermark: number | null;
    last_stable_offset: number | null;
    transaction: TransactionFacts | null;
    accepts_acks_all: boolean | null;
    replicas: ReplicaFacts[];
    summary: string;
    paragraphs: string[];
  };
  replicas: Record<number, ReplicaReport | undefined>;
  cuts: Record<number, { from: number; to: number; epoch: number | null } | undefined>;
}

interface ReplicaFacts {
  broker: number;
  standing: Standing;
  log_end: number | null;
  lag: number | null;
  evicted_in_ms: number | null;
  fault: string | null;
  text: string;
}

interface ReplicaReport {
  log_start: number;
  log_end: { offset: number };
  high_watermark: number;
  epochs: { epoch: number; start: number }[];
  leading: { epoch: number; lag_limit_ms: number; takeover?: { time: number; log_end: number } } | null;
  spans: TransactionSpan[];
  /** Where compaction has left no record. */
  gaps?: [from: number, to: number][];
}

interface TransactionFacts {
  transactional_id: string | null;
  producer_id: number;
  age_ms: number;
  standing: string;
}

interface TransactionSpan {
  from: number;
  to: number;
  producer_id: number;
  kind: "open" | "committed" | "aborted" | "commit_marker" | "abort_marker";
}

interface EventLine {
  time: number;
  subject: string;
  partition: [topic: string, index: number] | null;
  change: string;
  reason: string;
  tone: "plain" | "good" | "warning" | "bad" | "election";
}

interface LabNode {
  id: number;
  role: "broker" | "controller";
  state: "running" | "paused" | "down";
  disk: "ok" | "full" | "slow" | "hang" | "error";
}

interface Lab {
  time: number;
  past_faults: Note[];
  cluster: { nodes: LabNode[]; links: { from: number; to: number; state: "cut" | "slow" }[] };
  faults: { fault: string; fired: number | null; error?: string }[];
  lesson: Lesson | null;
  demo: { state: "writing" | "checking" } | { state: "done"; clean: boolean; report: string } | null;
}

interface Lesson {
  title: string;
  state: "starting" | "running" | "waiting" | "passed" | "failed";
  chapter: number;
  chapters: number;
  narration: string;
  steps: { text: string; result: string | null }[];
  topic: string | null;
  /** The view to look at. */
  view?: ViewChoice | null;
  error: string | null;
}

interface StoredRecord {
  offset: number;
  key: string | null;
  value: string | null;
}

/** The fields of the form for client faults, by name. */
type Draft = Record<string, string>;

/** Everything that the page is drawn from. */
interface State {
  picture: Picture | null;
  /** When the picture arrived, by `performance.now()`. */
  heard: number;
  /** Why there is no newer one. */
  trouble: string | null;
  /** What each replica of the shown partition last said, and when. */
  reports: Map<number, { report: ReplicaReport; heard: number }>;
  /** Null on a node's own page. */
  lab: Lab | null;
  lessons: [name: string, title: string, unit: string][];
  records: StoredRecord[];
  selection: { topic: string; index: number; search: string; from: number; troubled: boolean };
  /** The node whose faults are unfolded. */
  openNode: number | null;
  draft: Draft;
  allEvents: boolean;
  view: ViewChoice;
  /** The latest answer for each view that has been open. */
  viewData: ViewData;
  timeline: Timeline;
  /** Where on the timeline the page stands. It is null while the page is live. */
  cursor: Entry | null;
  isReplaying: boolean;
  /** This is set in a recorded file. */
  recording: Pick<Recording, "title" | "outcome"> | null;
  /** This is set in a state that was worked out for a past frame. */
  past: Past | null;
}
