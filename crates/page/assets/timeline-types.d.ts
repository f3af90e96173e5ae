// The timeline, and the data of a recorded file. That comes from src/recording/.

interface ReplicaSets {
  leader: number | null;
  leader_epoch: number;
  replicas: number[];
  isr: number[];
  min_isr: number;
  eligible?: number[];
  unverified?: number[];
  target?: number[];
}

type BrokerState = Picture["brokers"][0]["state"];

/** What a step changes in the drawing. All but a takeover are the server's `Change`. */
type Detail =
  | { kind: "controller_active"; term: number }
  | { kind: "registered" | "unregistered" | "topic_deleted" | "more_partitions" }
  | { kind: "broker_state"; before: BrokerState; after: BrokerState }
  | { kind: "topic_created"; partitions: number }
  | { kind: "partitions_added"; before: number; after: number }
  | { kind: "partition"; before: ReplicaSets; after: ReplicaSets }
  | { kind: "truncated"; broker: number; from: number; to: number; epoch: number | null }
  | { kind: "takeover"; broker: number; epoch: number; log_end: number };

/** One of the cluster's events, as the server sends it. */
interface RecordedChange extends EventLine {
  sequence: number;
  about: { kind: string; id?: number; topic?: string };
  detail: Detail | null;
  caught_up: [follower: number, log_end: number] | null;
}

/** Something that was done to the cluster: a fault, or a part or a step of a recorded run. */
interface Note {
  time: number;
  kind: "action" | "chapter";
  subject: string;
  text: string;
  tone: EventLine["tone"];
  topic: string | null;
  view: ViewChoice | null;
}

/** Something that was noted when it happened. The buttons of the timeline go from one to the next. */
interface Step extends EventLine, Partial<Pick<RecordedChange, "about" | "detail" | "caught_up">> {
  kind: "event" | "takeover" | "action" | "chapter";
  /** An event's own number, or that of the event which the step follows. Without one, the time decides. */
  sequence: number | null;
  /** This orders the steps of one millisecond. */
  arrival: number;
  topic?: string | null;
  view?: ViewChoice | null;
}

/** What the server said about one subject. */
interface Sample<Data = any> {
  kind: "sample";
  /** The subject, such as `cluster`, `lab`, `partition orders/0`, `partitions orders` or `log orders/0`. */
  key: string;
  time: number;
  /** When the data was last seen to be the same. */
  until: number;
  /** The latest event that the data takes into account. Without one, the time decides. */
  sequence: number | null;
  data: Data;
  /** The length of the data as JSON. */
  size: number;
  /** For a partition, this has what each replica last said, even if it is silent now. */
  reports?: State["reports"];
}

type Entry = Step | Sample;

/** An entry's place. The controller's order of events comes first, since the clocks of nodes differ. */
type Order = [sequence: number, time: number, arrival: number];

/** A place at which the timeline can stop. */
interface Frame {
  entry: Entry;
  order: Order;
}

/** Every list is oldest first. */
interface Timeline {
  clusterId: string | null;
  events: (Step & { sequence: number })[];
  /** The other steps, by a key that tells a repeat. */
  notes: Map<string, Step>;
  samples: Sample[];
  samplesByKey: Map<string, Sample[]>;
  sampleSize: number;
  arrivals: number;
}

interface Recording {
  title: string;
  outcome: { text: string; tone: EventLine["tone"] };
  changes: RecordedChange[];
  samples: Record<string, Pick<Sample, "time" | "until" | "sequence" | "data">[]>;
  notes: Note[];
}

type ClusterPicture = Omit<Picture, "time" | "is_consistent" | "partition" | "partitions" | "events" | "changes">;
type PartitionName = { topic: string; index: number };

/** What is known about the frame that a state was made for. */
interface Past {
  frame: Frame;
  /** How much older than the frame the sample in view is. It is null if there is none. */
  sampleAge: number | null;
  hasLogs: boolean;
  /** Whether the timeline has every event that the drawn leader and ISR could depend on. */
  isComplete: boolean;
  /** Why no partition is drawn. */
  absence: string | null;
  chapter: Step | null;
}
