// Reading a scrape of /metrics, and what happened between two.

/**
 * One process's totals over all its brokers and queues.
 * @typedef {object} Sample
 * @property {number} at In milliseconds.
 * @property {Map<string, number>} totals By the metric's name without its prefix; publishes are by outcome.
 * @property {Map<number, number>} confirms How many took at most that many seconds.
 */

const LINE = /^consign_(\w+)(?:\{(.*)\})? (\S+)$/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/gs;
const NOT_REFUSED = ["confirmed", "pending", "duplicate"];

/** @param {string | undefined} labels @param {string} wanted */
const label = (labels = "", wanted) => [...labels.matchAll(LABEL)].find(([, name]) => name === wanted)?.[2] ?? "";

/** @template K @param {Map<K, number>} sums @param {K} key @param {string} value */
const add = (sums, key, value) => sums.set(key, (sums.get(key) ?? 0) + Number(value));

/** @param {string} text @param {number} at @returns {Sample} */
export function parse(text, at) {
  const sample = { at, totals: new Map(), confirms: new Map() };
  for (const line of text.split("\n")) {
    const [, name, labels, value] = LINE.exec(line) ?? [];
    if (name === "confirm_seconds_bucket") {
      add(sample.confirms, Number(label(labels, "le").replace("Inf", "Infinity")), value);
    } else if (name === "publishes_total") {
      const outcome = label(labels, "outcome");
      add(sample.totals, NOT_REFUSED.includes(outcome) ? outcome : "refused", value);
    } else if (name === "link_up") add(sample.totals, "links_down", String(1 - Number(value)));
    else if (name) add(sample.totals, name, value);
  }
  return sample;
}

/**
 * @typedef {(before: Sample, now: Sample) => number | null} Measure
 * Both samples are of one process. For its first they are the same.
 */

/** A gauge that is left out is unknown, not zero. @param {string} name @returns {Measure} */
export const level = (name) => (_before, now) => now.totals.get(name) ?? null;

/** A sum over all queues, which is unknown while any broker cannot be asked. @param {string} name @returns {Measure} */
export const queueLevel = (name) => (before, now) => (now.totals.get("links_down") ? null : level(name)(before, now));

/** Its increase in a second. @param {string} name @returns {Measure} */
export const rate = (name) => (before, now) =>
  now.at > before.at ? (((now.totals.get(name) ?? 0) - (before.totals.get(name) ?? 0)) * 1000) / (now.at - before.at) : null;

/** It interpolates within a bucket, and is null if nothing was confirmed. @param {number} share @returns {Measure} */
export const confirmTime = (share) => (before, now) => {
  const within = (/** @type {number} */ bound) => (now.confirms.get(bound) ?? 0) - (before.confirms.get(bound) ?? 0);
  const rank = share * within(Infinity);
  if (!rank) return null;
  let lower = 0;
  for (const upper of [...now.confirms.keys()].filter(Number.isFinite).sort((a, b) => a - b)) {
    if (within(upper) >= rank) return lower + ((upper - lower) * (rank - within(lower))) / (within(upper) - within(lower));
    lower = upper;
  }
  return lower;
};
