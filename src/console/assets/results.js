// The results of the operator's actions. They stay on every view until they are dismissed, or the next action starts.

/** @import {Child} from "./dom.js" */
import { el, fill } from "./dom.js";
import { clock } from "./format.js";
import { forgetAnswers } from "./memory.js";
import { button, notice } from "./widgets.js";

/** A view may place it. Otherwise it goes above the view. */
export const results = el("div", { class: "problems outcome", role: "status", tabindex: -1 });

/** Removes the results of the actions that have ended. */
export function dismissResults() {
  for (const each of results.querySelectorAll(":scope > :not([aria-busy])")) each.remove();
}

/**
 * Shows that an action is under way. The function that it returns shows the action's result instead.
 * @param {string} subject What was asked for, in words that are clear on any view.
 * @param {string} [working]
 */
export function begin(subject, working = "Working…") {
  dismissResults();
  const entry = el("div", { class: "problems", "aria-busy": "true" }, notice("plain", working, subject));
  results.append(entry);
  return (/** @type {Child} */ result) => {
    forgetAnswers();
    if (!result) return entry.remove();
    const caption = el("p", { class: "muted" }, `${subject}, at ${clock(Date.now())}`);
    entry.removeAttribute("aria-busy");
    fill(entry, result, el("div", { class: "pager" }, caption, button("Dismiss", () => entry.remove(), "quiet")));
  };
}
