// The lesson that is being taken: its story, its question, its steps, and the list to choose one from.

import { box, make } from "./dom.js";
import { definitions, explained } from "./glossary.js";

/** @param {State["lessons"]} lessons */
export function lessonList(lessons) {
  const options = lessons.map(([name, title], index) => make("option", { value: name }, `${index + 1}. ${title}`));
  const units = [...new Set(lessons.map(([, , unit]) => unit))].map((label) =>
    make("optgroup", { label }, options.filter((_, index) => lessons[index][2] === label)),
  );
  return make("select", { id: "lessons", "aria-label": "Lessons" }, make("option", { value: "" }, "Lessons"), units);
}

/** @param {Lesson} lesson */
export function lessonSection(lesson) {
  const { title, state, chapter, chapters, narration, terms, question, theory, next_lesson } = lesson;
  const isAsking = state === "waiting" && question?.right === null;
  /** @type {Set<string>} */
  const seen = new Set();
  const [onward, order] =
    state === "passed"
      ? ["Next lesson", next_lesson && { do: "start_lesson", name: next_lesson }]
      : [isAsking ? "Just show me" : "Next", { do: "next_step" }];
  const link = { href: `page/lab/theory?${new URLSearchParams({ link: theory ?? "" })}`, target: "_blank" };
  const story = box(
    "div.story",
    box("hgroup", box("h3", title), box("h2", state === "starting" ? "Lesson" : `part ${chapter} of ${chapters}`)),
    box("p", state === "starting" ? "Starting a cluster of its own…" : explained(narration, seen)),
    box(
      "div.actions",
      order && lessonButton(onward, order, isAsking ? "" : "primary", state !== "waiting" && state !== "passed"),
      lessonButton("Leave the lesson", { do: "end_lesson" }),
      theory && make("a", link, "Read the theory"),
      state === "passed" && box("span.badge.good", "Every expectation was met"),
    ),
  );
  const work = box("div.work", question && prediction(question, isAsking, seen), steps(lesson));
  return box("section.lesson", story, work, terms.length > 0 && definitions(terms));
}

/** @param {Question} question @param {boolean} isAsking @param {Set<string>} seen */
function prediction({ text, choices, chosen, right }, isAsking, seen) {
  const asked = box("p", box("strong", "Predict: "), explained(text, seen));
  if (isAsking) {
    const buttons = choices.map((label, choice) => lessonButton(label, { do: "predict", choice }, "choice"));
    return box("div.question", asked, buttons);
  }
  const guess = chosen !== null && chosen !== right && box("small", `You predicted: ${choices[chosen]}`);
  const [tone, verdict] = chosen === right ? ["good", "✓ As you predicted"] : ["accent", "The answer"];
  const answer = right !== null && box("p", box(`span.badge.${tone}`, verdict), ` ${choices[right]}`);
  return make("div.question", { role: "status" }, asked, guess, answer);
}

/** @param {Lesson} lesson */
function steps(lesson) {
  const current = lesson.steps.findIndex(({ result }) => result === null);
  const rows = lesson.steps.map(({ text, result }, index) => {
    const mark = result !== null ? "done" : index !== current ? "" : lesson.state === "failed" ? "failed" : "current";
    return box(`li.${mark}`, box("code", text), result ? box("pre", result) : null);
  });
  const failure = lesson.error && box("li.failed", box("pre", lesson.error));
  return (rows.length > 0 || failure) && make("ol.steps", { tabindex: 0, "aria-label": "Steps" }, rows, failure);
}

/**
 * A button that keeps the focus while it has to wait, which a disabled one would not. The lab ignores it meanwhile.
 * @param {string} label @param {object} order @param {string} [style] @param {boolean} [isWaiting]
 */
function lessonButton(label, order, style = "", isWaiting = false) {
  return make(`button.${style}`, { "data-order": JSON.stringify(order), "aria-disabled": `${isWaiting}` }, label);
}
