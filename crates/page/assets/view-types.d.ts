// The views, and the JSON under /page/view/. It comes from src/views/.

interface View {
  label: string;
  /** The parameters of its request, or null if there is nothing to ask. */
  parameters?: (state: State) => Record<string, string | number | boolean> | null;
  /** Its sections. */
  draw?: (state: State) => import("./dom.js").Child[];
}

/** The chosen view, and what is chosen inside the views. A button with `data-view` holds a part of this as JSON. */
interface ViewChoice {
  name: string;
  group?: string;
  /** Where the Log view's records begin. */
  window?: Place | null;
  /** The record that is followed. */
  record?: Place | null;
  /** How many partitions the Producer view imagines to be added. */
  added?: number;
  allSteps?: boolean;
}

/** A partition's name, such as `orders/0`, and an offset in it. */
type Place = [partition: string, offset: number];

/** A view's entry is null if its last request failed. */
interface ViewData {
  producer?: ProducerView | null;
  log?: LogView | null;
  group?: GroupView | null;
  controller?: ControllerView | null;
  record?: RecordView | null;
}

interface KeyHashes {
  murmur2: number;
  crc32: number;
}

interface LogRecord {
  offset: number;
  time: number;
  producer_id: number | null;
  key: string | null;
  key_hashes: KeyHashes | null;
  value: string | null;
  is_tombstone: boolean;
  standing: { kind: "latest" | "keyless" | "open" | "aborted" | "marker" } | { kind: "replaced"; by: number };
  is_removable: boolean;
  expires: number | null;
}

interface LogBatch {
  base: number;
  next: number;
  size_bytes: number;
  is_read: boolean;
  is_marker: boolean;
}

interface LogWindow {
  from: number;
  to: number;
  batches: LogBatch[];
  records: LogRecord[];
  is_complete: boolean;
}

/** A record, or the offsets of a batch whose records are not shown. */
interface LogItem {
  from: number;
  to: number;
  record: LogRecord | null;
}

interface Segment {
  number: number;
  base: number;
  next: number;
  size_bytes: number;
  newest: number;
  compaction: "clean" | "dirty" | "young" | "unstable" | "blocked" | "active" | null;
}

interface LogReport {
  time: number;
  start: number;
  end: number;
  high_watermark: number;
  size_bytes: number;
  segment_bytes: number;
  segment_ms: number;
  segment_count: number;
  segments: Segment[];
  retention: { ms: number | null; bytes: number | null; next_start: number; check_interval_ms: number } | null;
  compaction: {
    is_enabled: boolean;
    cleanable_end: number;
    dirty_ratio: number;
    min_dirty_ratio: number;
    min_lag_ms: number;
    delete_retention_ms: number;
    is_due: boolean;
  } | null;
  index: {
    base: number;
    interval_bytes: number;
    offset_count: number;
    offsets: [offset: number, position: number][];
    time_count: number;
    times: [time: number, offset: number][];
  } | null;
}

interface LogView {
  topic: string;
  index: number;
  broker: number;
  shows_records: boolean;
  log: LogReport;
  window: LogWindow | null;
}

interface ProducerView {
  topic: string;
  partition_count: number;
  shows_records: boolean;
  partitions: { index: number; leader: number | null; end: number | null; window: LogWindow | null }[];
  examples: [key: string, hashes: KeyHashes][];
}

interface BatchTrace {
  base: number;
  next: number;
  appended: number;
  acks_all: boolean;
  written_us: number | null;
  replicated_us: [broker: number, micros: number][];
  committed_us: number | null;
  acknowledged_us: number | null;
  is_refused: boolean;
  fetched_us: [client: string, micros: number][];
}

interface RecordView extends LogView {
  chosen: LogWindow | null;
  trace: { leader: number; epoch: number; batches: BatchTrace[] } | null;
}

/** Partition indexes by topic. */
type Assignment = Record<string, number[]>;

interface Member {
  id: string;
  client_id: string;
  host: string;
  owns: Assignment;
  gives_up: Assignment;
  gains: Assignment;
  awaited: "heartbeat" | "revocation" | "join" | "sync" | "assignments" | "successor" | null;
  last_heard_ms: number;
}

interface GroupStep {
  time: number;
  protocol: "classic" | "consumer";
  state: string;
  generation: number;
  cause: string | null;
  members: Member[];
}

interface GroupPartition {
  topic: string;
  index: number;
  owner: [id: string, client: string] | null;
  committed: number | null;
  position: number | null;
  end: number | null;
  lag: number | null;
}

interface GroupView {
  group: string;
  explanation: {
    coordinator: number;
    protocol: "classic" | "consumer";
    state: string;
    generation: number;
    assignor: string | null;
    waits_for: string[];
    paragraphs: string[];
    members: Member[];
  } | null;
  member_count: number;
  partitions: GroupPartition[] | null;
  partition_count: number;
  lag: number | null;
  steps: GroupStep[] | null;
}

interface VoterReport {
  role: "leader" | "leader_without_majority" | "follower" | "leaderless" | "candidate" | "learner";
  term: number;
  committed: number | null;
  entries: { index: number; term: number; kinds: string[] }[];
  votes: { time: number; term: number; candidate: number; is_elected: boolean }[];
  heartbeats: { broker: number; last_heard_ms: number; applied: number }[];
  session_timeout_ms: number;
}

interface ControllerView {
  broker: number;
  voters: [id: number, report: VoterReport | null][];
}
