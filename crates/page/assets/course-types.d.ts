// The JSON of a lesson's question and of a forecast, as far as the scripts read it.

interface Question {
  text: string;
  choices: string[];
  chosen: number | null;
  /** Null until the steps have shown it. */
  right: number | null;
}

interface Lesson {
  /** The glossary's names of the terms that are new in this part. */
  terms: string[];
  question: Question | null;
  theory: string | null;
  next_lesson: string | null;
}

interface WhatIf {
  /** Why there is no forecast. */
  reason?: string;
  forecast?: {
    summary: string;
    totals: { affected: number };
    quorum: { after: boolean; text: string };
    partitions: {
      topic: string;
      partition: number;
      leaders: (number | null)[];
      acks_all: string;
      could_lose_records: string | null;
      text: string;
    }[];
    notes: string[];
  };
}
