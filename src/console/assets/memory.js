// What outlasts a view: what was typed and shown on each entry of the browser's history. Only Back and Forward return to an
// entry, so a link always opens its view afresh. It is all in memory, so a reload forgets it.

const MAX_VISITS = 30;

/** What has been typed into a view's controls, each with the value that it was typed over. */
class Draft {
  /** @type {Map<string, {base: string, value: string}>} */
  #typed = new Map();

  get size() {
    return this.#typed.size;
  }

  /** @param {string} name @param {string} base @param {string} value */
  set(name, base, value) {
    if (value === base) this.#typed.delete(name);
    else this.#typed.set(name, { base, value });
  }

  /** It drops what was typed over another value, which would undo a change that the operator has not seen. @param {string} name @param {string} base */
  get(name, base) {
    if (this.#typed.get(name)?.base !== base) this.#typed.delete(name);
    return this.#typed.get(name)?.value;
  }

  clear() {
    this.#typed.clear();
  }
}

/**
 * One entry of the browser's history.
 * @typedef {object} Visit
 * @property {string} address
 * @property {number} scroll
 * @property {Set<string>} opened The rows whose details are open.
 * @property {Draft} draft
 * @property {{value: any, at: number}} [answer]
 */

/** The one that was used longest ago comes first. @type {Map<string, Visit>} */
const visits = new Map();
let entries = 0;

/** The current entry of the history. */
export function visit() {
  if (!history.state) history.replaceState(`${performance.timeOrigin} ${(entries += 1)}`, "");
  const here = visits.get(history.state) ?? { address: location.hash, scroll: 0, opened: new Set(), draft: new Draft() };
  visits.delete(history.state);
  visits.set(history.state, here);
  if (visits.size > MAX_VISITS) visits.delete([...visits.keys()][0]);
  return here;
}

export const draft = () => visit().draft;

/** Drops the drafts at the addresses that have this parameter. @param {string} name @param {string} value */
export function forgetDrafts(name, value) {
  for (const each of visits.values()) if (new URLSearchParams(each.address.replace(/^[^?]*/, "")).get(name) === value) each.draft.clear();
}

/** For when a change may have made them untrue. */
export function forgetAnswers() {
  for (const each of visits.values()) delete each.answer;
}

/** For when another person may sign in. */
export const forgetVisits = () => visits.clear();

/**
 * Wraps a costly request. After Back or Forward, the first call gives the answer that was on the screen, with its time.
 * @template T
 * @param {(signal: AbortSignal) => Promise<T>} load
 * @returns {(signal: AbortSignal) => Promise<{value: T, at: number, isOld: boolean}>}
 */
export function remembered(load) {
  const here = visit();
  let isFirst = true;
  return async (signal) => {
    if (!isFirst) delete here.answer;
    isFirst = false;
    const isOld = Boolean(here.answer);
    return { ...(here.answer ??= { value: await load(signal), at: Date.now() }), isOld };
  };
}
