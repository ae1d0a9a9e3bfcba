// Asking before a change, making it, and saying how it went.

/** @import {Message} from "./types.js" */
import { LONG, asProblem, isInDoubt, request, segment } from "./api.js";
import { el, fill } from "./dom.js";
import { plural } from "./format.js";
import { begin, results } from "./results.js";
import { button, facts, failure, notice } from "./widgets.js";

const GONE = "They were gone already, or the token may not manage them.";

/**
 * @typedef {object} Action
 * @property {string} verb
 * @property {string} [yes] The words that confirm it, where the verb alone would be unclear.
 * @property {string} done The verb's past tense.
 * @property {string} noun
 * @property {string} effect What the operator should know first.
 * @property {boolean} [destructive]
 * @property {boolean} [mayComeBack] If it fails midway, it may not have lasted for some of those that it counted.
 * @property {[string, string][]} [scope] The filters that it acts under, each with its label.
 */

/**
 * @typedef {object} Outcome
 * @property {number} count
 * @property {string} [title] It replaces the count.
 * @property {string} [detail]
 * @property {string} [caveat] Why it is not a success, though the gateway did what it was asked.
 * @property {boolean} [truncated]
 * @property {unknown} [error]
 */

/** @param {string} question @param {Omit<Action, "done" | "noun">} action @param {AbortSignal} left @returns {Promise<boolean>} */
export function ask(question, { verb, yes, effect, destructive, scope }, left) {
  const dialog = el("dialog", { "aria-labelledby": "question", "aria-describedby": "effect" });
  const back = button("Go back", () => dialog.close());
  back.autofocus = true;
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

/** How far an action got before its error. @param {Action} action @param {Outcome} outcome */
function progress({ done, noun, mayComeBack }, { count, title, caveat, error }) {
  const { failed: refused, mayRepeat } = asProblem(error);
  if (mayRepeat) {
    const repeats = "More may have gone, and still be listed here. If you redrive those, consumers get them twice.";
    return notice("warn", `${done} at least ${plural(count, noun)}`, repeats);
  }
  if (refused) return notice("warn", `${done} ${plural(count, noun)}; ${plural(refused, noun)} could not be sent`);
  return count > 0 && notice("warn", title ?? `${done} ${mayComeBack ? "up to " : ""}${plural(count, noun)}, but not all`, caveat);
}

/** @param {Action} action @param {Outcome} outcome */
function report(action, outcome) {
  const { count, title = `${action.done} ${plural(count, action.noun)}`, detail, caveat, truncated, error } = outcome;
  if (error) return [progress(action, outcome), ...failed(error)];
  if (truncated) return notice("warn", title, "The gateway stopped before the end of the queue. Repeat it for the rest.");
  if (!count) return notice("warn", title, GONE);
  return notice(caveat ? "warn" : "good", title, caveat ?? detail);
}

/** @param {"retry" | "cancel"} verb @param {string | undefined} broker @param {object} body @param {AbortSignal} [signal] */
export const changeMatches = (verb, broker, body, signal) =>
  request("POST", `/v1/messages/${verb}`, { query: { broker }, body, signal, patience: LONG });

/**
 * Runs a view's actions one at a time, and reports each in `results`.
 * @param {AbortSignal} left @param {() => void} reload
 */
export function actor(left, reload) {
  let busy = false;
  /** @param {Action} action @param {string} what @param {() => Promise<Outcome>} work */
  async function act(action, what, work) {
    if (busy || !(await ask(`${action.verb} ${what}?`, action, left))) return;
    busy = true;
    const end = begin(`${action.verb} ${what}`);
    results.focus();
    const outcome = await work().catch((error) => ({ count: asProblem(error).count ?? 0, error }));
    busy = false;
    end(report(action, outcome));
    reload();
  }
  /**
   * Counts what an action would take, for its dialog. It gives nothing if that fails, there is none, or the operator has left.
   * @template {{count: number}} T
   * @param {() => Promise<T>} read @returns {Promise<T | undefined>}
   */
  async function countFirst(read) {
    if (busy) return undefined;
    busy = true;
    const end = begin("Count the messages", "Counting…");
    try {
      const counted = await read();
      end(!counted.count && notice("warn", "Nothing to do", GONE));
      if (!counted.count) reload();
      return left.aborted || !counted.count ? undefined : counted;
    } catch (error) {
      end(!left.aborted && failure(error));
      return undefined;
    } finally {
      busy = false;
    }
  }
  /**
   * The same, for the journal's messages.
   * @param {"retry" | "cancel"} verb @param {string | undefined} broker @param {object} selection
   * @returns {Promise<{count: number, snapshot: string} | undefined>}
   */
  const countMatches = (verb, broker, selection) => countFirst(() => changeMatches(verb, broker, { ...selection, dry_run: true }, left));
  return { act, countFirst, countMatches };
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
 * @param {string[]} ids @param {(path: string) => Promise<Message>} change
 */
export async function forEachMessage(ids, change) {
  /** @type {Message[]} */
  const answers = [];
  let firstError;
  for (const id of ids) {
    try {
      answers.push(await change(`/v1/messages/${segment(id)}`));
    } catch (error) {
      firstError ??= error;
      if ([0, 401].includes(asProblem(error).status)) break;
    }
  }
  return { count: answers.length, error: firstError, answers };
}

/** @param {string[]} ids @returns {Promise<Outcome>} */
export const cancelEach = (ids) => forEachMessage(ids, (path) => request("DELETE", path));
