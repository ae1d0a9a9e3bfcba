// Asking before a change, making it, and saying how it went.

import { asProblem, isInDoubt, request, segment } from "./api.js";
import { el, fill } from "./dom.js";
import { plural } from "./format.js";
import { button, facts, failure, notice } from "./widgets.js";

/**
 * @typedef {object} Action
 * @property {string} verb
 * @property {string} [yes] The words that confirm it, where the verb alone would be unclear.
 * @property {string} done The verb's past tense.
 * @property {string} noun
 * @property {string} effect What the operator should know first.
 * @property {boolean} [destructive]
 * @property {[string, string][]} [scope] The filters that it acts under, each with its label.
 */

/** @typedef {{count: number, title?: string, truncated?: boolean, error?: unknown}} Outcome `title` replaces the count. */

/** @param {string} question @param {Action} action @param {AbortSignal} left @returns {Promise<boolean>} */
function ask(question, { verb, yes, effect, destructive, scope }, left) {
  const dialog = el("dialog", { "aria-labelledby": "question", "aria-describedby": "effect" });
  const back = button("Go back", () => dialog.close());
  const ahead = button(yes ?? verb, () => dialog.close("yes"), destructive ? "primary danger" : "primary");
  const description = el("div", { id: "effect", class: "stack" }, scope && facts(scope), el("p", {}, effect));
  const words = [el("h2", { id: "question" }, question), description];
  fill(dialog, words, el("div", { class: "buttons" }, back, ahead));
  document.body.append(dialog);
  dialog.showModal();
  const dismiss = () => dialog.close();
  left.addEventListener("abort", dismiss);
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      left.removeEventListener("abort", dismiss);
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    });
  });
}

/** The notices for a change that failed. @param {unknown} error */
export function failed(error) {
  return [failure(error), isInDoubt(error) && notice("warn", "It may have taken effect", "Look before you repeat it.")];
}

/** @param {Action} action @param {Outcome} outcome */
function report({ done, noun }, { count, title = `${done} ${plural(count, noun)}`, truncated, error }) {
  if (error) return [count > 0 && notice("warn", `${title}, but not all`), ...failed(error)];
  if (truncated) return notice("warn", title, "The gateway stopped before the end of the queue. Repeat it for the rest.");
  return count ? notice("good", title) : notice("warn", title, "They were gone already, or the token may not manage them.");
}

/**
 * Runs a view's actions one at a time. `element` is where it reports.
 * @param {AbortSignal} left @param {() => void} reload
 */
export function actor(left, reload) {
  const element = el("div", { class: "problems outcome", role: "status", tabindex: -1 });
  let busy = false;
  /** @param {Action} action @param {string} what @param {() => Promise<Outcome>} work */
  async function act(action, what, work) {
    if (busy || !(await ask(`${action.verb} ${what}?`, action, left))) return;
    busy = true;
    fill(element, notice("plain", "Working…"));
    element.focus();
    const outcome = await work().catch((error) => ({ count: asProblem(error).count ?? 0, error }));
    busy = false;
    fill(element, report(action, outcome));
    reload();
  }
  /**
   * For an action that must count its messages before it asks. It gives nothing if that fails, or the operator has left.
   * @template T
   * @param {() => Promise<T>} work
   */
  async function counting(work) {
    if (busy) return undefined;
    busy = true;
    fill(element, notice("plain", "Counting…"));
    try {
      const counted = await work();
      fill(element);
      return left.aborted ? undefined : counted;
    } catch (error) {
      fill(element, failure(error));
      return undefined;
    } finally {
      busy = false;
    }
  }
  return { element, act, counting };
}

/** @param {string} state @returns {Action} */
export function retrying(state) {
  const effect =
    state === "overdue"
      ? "The retained copy is sent. If the first is still in the queue, consumers get both, with the same id."
      : "The gateway sends now, with a new allowance of attempts. Unless the cause is mended, it will fail again.";
  return { verb: "Retry", done: "Retried", noun: "message", effect };
}

/** @type {Action} */
export const CANCELLING = {
  verb: "Cancel",
  yes: "Cancel for good",
  done: "Cancelled",
  noun: "message",
  effect: "The gateway drops its copy and never sends it again. This cannot be undone. A copy sent earlier may still arrive.",
  destructive: true,
};

/** @type {Action} */
export const WITHDRAWING = { ...CANCELLING, effect: "No consumer will ever get what you cancel. This cannot be undone." };

/**
 * One message's refusal does not hold up the others.
 * @param {"retry" | "cancel"} change @param {string[]} ids @returns {Promise<Outcome>}
 */
export async function changeEach(change, ids) {
  /** @type {Outcome} */
  const outcome = { count: 0 };
  for (const id of ids) {
    try {
      const path = `/v1/messages/${segment(id)}`;
      await (change === "retry" ? request("POST", `${path}/retry`) : request("DELETE", path));
      outcome.count += 1;
    } catch (error) {
      outcome.error ??= error;
      if ([0, 401].includes(asProblem(error).status)) break;
    }
  }
  return outcome;
}
