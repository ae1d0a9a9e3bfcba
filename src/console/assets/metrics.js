// Reading a scrape of /metrics, and what happened between two.

/**
 * One process's totals over all its brokers and queues.
 * @typedef {object} Sample
 * @property {number} at In milliseconds.
 * @property {Map<string, number>} totals Of the gauges, by the metric's name without its prefix.
 * @property {Map<string, [string, number]>} counters Each series, with the name that it is plotted under. Publishes are by outcome.
 * @property {Map<string, number>} increases By those names, since the sample before.
 * @property {Map<number, number>} confirms How many took at most that many seconds.
 */

const LINE = /^consign_(\w+)(?:\{(.*)\})? (\S+)$/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/gs;
/** Any other outcome of a publish is a failure. The journal keeps a message whose confirm has not come in time. */
const OUTCOMES = new Map([["confirmed", "confirmed"], ["pending", "pending"], ["confirm-timeout", "pending"], ["duplicate", "duplicate"]]);

/** @param {string | undefined} labels @param {string} wanted */
const label = (labels = "", wanted) => [...labels.matchAll(LABEL)].find(([, name]) => name === wanted)?.[2] ?? "";

/** @template K @param {Map<K, number>} sums @param {K} key @param {string} value */
const add = (sums, key, value) => sums.set(key, (sums.get(key) ?? 0) + Number(value));

/** @param {string} text @param {number} at @returns {Sample} */
export function parse(text, at) {
  const sample = { at, totals: new Map(), counters: new Map(), increases: new Map(), confirms: new Map() };
  for (const line of text.split("\n")) {
    const [, name, labels, value] = LINE.exec(line) ?? [];
    if (name === "confirm_seconds_bucket") {
      add(sample.confirms, Number(label(labels, "le").replace("Inf", "Infinity")), value);
    } else if (name?.endsWith("_total")) {
      const plotted = name === "publishes_total" ? (OUTCOMES.get(label(labels, "outcome")) ?? "failed") : name;
      sample.counters.set(`${name} ${labels}`, [plotted, Number(value)]);
    } else if (name === "link_up") add(sample.totals, "links_down", String(1 - Number(value)));
    else if (name) add(sample.totals, name, value);
  }
  return sample;
}

/**
 * Compares each series with itself, because a queue's counters go when it is deleted, and start at 0 if it comes back.
 * @param {Sample} before Its counters are no longer needed afterwards. @param {Sample} now
 */
export function noteIncreases(before, now) {
  for (const [series, [name, value]] of now.counters) {
    const earlier = before.counters.get(series)?.[1] ?? 0;
    add(now.increases, name, String(value < earlier ? value : value - earlier));
  }
  before.counters.clear();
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
export const rate = (name) => (before, now) => (now.at > before.at ? ((now.increases.get(name) ?? 0) * 1000) / (now.at - before.at) : null);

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
