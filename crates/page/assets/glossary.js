// Terms that explain themselves, when the pointer or the focus is on them.

import { box, make } from "./dom.js";
import { TERMS } from "./terms.js";

const MARGIN = 8;
/** The meaning of each name, in lower case. */
const MEANINGS = new Map(
  TERMS.trim().split("\n\n").flatMap((entry) => {
    const [names, ...lines] = entry.split("\n");
    return names.split(", ").map((name) => [name.toLowerCase(), lines.join(" ")]);
  }),
);
const NAMES = [...MEANINGS.keys()].sort((a, b) => b.length - a.length).map((name) => name.replaceAll(".", "\\."));
/** A name, where it is not a part of a longer word or of a setting's name. */
const MENTION = new RegExp(`(?<![\\w./=-])(${NAMES.join("|")})s?(?![\\w/=-]|\\.\\w)`, "gi");

const tip = make("div", { id: "tip", role: "tooltip", hidden: true });

/**
 * A word that explains itself. One that the glossary lacks stays plain text.
 * @param {string} name A name in terms.js, in any case, or its plural. @param {string} [label] What is shown.
 */
export function term(name, label = name) {
  const meaning = meaningOf(name);
  return meaning ? make("span.term", { tabindex: 0, "aria-description": meaning }, label) : label;
}

/**
 * A text in which the first mention of each term explains itself.
 * @param {string} text @param {Set<string>} [seen] Shared by texts that are read together.
 */
export function explained(text, seen = new Set()) {
  const parts = [];
  let end = 0;
  for (const { 0: words, 1: name, index } of text.matchAll(MENTION)) {
    const meaning = meaningOf(name) ?? "";
    if (seen.has(meaning)) continue;
    seen.add(meaning);
    parts.push(text.slice(end, index), term(name, words));
    end = index + words.length;
  }
  return [...parts, text.slice(end)];
}

/** A list of terms with their meanings. @param {string[]} names */
export function definitions(names) {
  return box("dl.definitions", names.map((name) => box("div", box("dt", name), box("dd", meaningOf(name)))));
}

/** @param {string} name */
function meaningOf(name) {
  return MEANINGS.get(name.toLowerCase()) ?? MEANINGS.get(name.toLowerCase().replace(/s$/, ""));
}

/**
 * Puts a floating element below another, or else above it.
 * @param {Element} it @param {Element} by @param {Element | null} [spared] It goes to the right of this, if it fits.
 */
export function placeBeside(it, by, spared) {
  if (!(it instanceof HTMLElement)) return;
  const { left, top, bottom } = by.getBoundingClientRect();
  const [maxLeft, maxTop] = [innerWidth - it.offsetWidth - 3 * MARGIN, innerHeight - it.offsetHeight - MARGIN];
  const beyond = (spared?.getBoundingClientRect().right ?? Infinity) + MARGIN;
  const place =
    beyond <= maxLeft
      ? [beyond, Math.min(top, maxTop)]
      : [Math.min(left, maxLeft), bottom + MARGIN <= maxTop ? bottom + MARGIN : top - it.offsetHeight - MARGIN];
  [it.style.left, it.style.top] = place.map((pixels) => `${Math.max(MARGIN, pixels)}px`);
}

/** @param {EventTarget | null} target */
function showTip(target) {
  const word = target instanceof Element ? target.closest(".term") : null;
  tip.toggleAttribute("hidden", !word);
  if (!word) return;
  tip.textContent = word.getAttribute("aria-description");
  placeBeside(tip, word);
}

document.body.append(tip);
document.addEventListener("mouseover", ({ target }) => showTip(target));
document.addEventListener("focusin", ({ target }) => showTip(target));
document.addEventListener("focusout", () => showTip(null));
document.addEventListener("keydown", ({ key }) => key === "Escape" && showTip(null));
// The focus may have scrolled its term into view.
addEventListener("scroll", () => {
  if (!tip.hasAttribute("hidden")) showTip(document.querySelector(".term:is(:hover, :focus)"));
});
