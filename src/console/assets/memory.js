// What outlasts a view: what was typed at each address, and what each entry of the browser's history showed.
// It is all in memory, so a reload forgets it.

const MAX_DRAFTS = 50;
const MAX_VISITS = 20;

/**
 * One entry of the browser's history.
 * @typedef {object} Visit
 * @property {number} scroll
 * @property {Set<string>} opened The rows whose details are open.
 * @property {{value: any, at: number}} [answer]
 */

/** By address, and then by the control's name. @type {Map<string, Map<string, string>>} */
const drafts = new Map();
/** @type {Map<string, Visit>} */
const visits = new Map();
let entries = 0;

/**
 * Gets or makes an entry, and drops the one that was used longest ago if there are too many.
 * @template T
 * @param {Map<string, T>} all @param {number} max @param {string} key @param {T} blank
 */
function use(all, max, key, blank) {
  const entry = all.get(key) ?? blank;
  all.delete(key);
  all.set(key, entry);
  if (all.size > max) all.delete([...all.keys()][0]);
  return entry;
}

/** What has been typed at the current address. */
export const draft = () => use(drafts, MAX_DRAFTS, location.hash, new Map());

/** The current entry of the history. */
export function visit() {
  if (!history.state) history.replaceState(`${performance.timeOrigin} ${(entries += 1)}`, "");
  return use(visits, MAX_VISITS, history.state, { scroll: 0, opened: new Set() });
}

/** For when a change, or another token, may have made them untrue. */
export function forgetAnswers() {
  for (const each of visits.values()) delete each.answer;
}

/**
 * Wraps a costly request. After Back or Forward, the first call gives the answer that was on the screen, with its time.
 * @template T
 * @param {(signal: AbortSignal) => Promise<T>} load
 * @returns {(signal: AbortSignal) => Promise<{value: T, at: number}>}
 */
export function remembered(load) {
  const here = visit();
  let isFirst = true;
  return async (signal) => {
    if (!isFirst) delete here.answer;
    isFirst = false;
    return (here.answer ??= { value: await load(signal), at: Date.now() });
  };
}
