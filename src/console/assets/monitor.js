// Polls the status, the metrics and the token's rights. Behind a load balancer any replica may answer, so the first two
// are kept by process.

/** @import {Problem} from "./api.js" */
/** @import {Sample} from "./metrics.js" */
/** @import {Peer, Status} from "./types.js" */
import { access, refreshAccess } from "./access.js";
import { asProblem, requestText } from "./api.js";
import { noteIncreases, parse } from "./metrics.js";

const EVERY = 2000;
const PATIENCE = 8000;
/** The token's rights change only when the gateway reloads its config, so they are read at one poll in this many. */
const POLLS_PER_ACCESS = 5;
/** A replica is no longer shown once it has missed this many of the turns that a load balancer would give it. */
const TURNS = 6;
export const HISTORY = 5 * 60_000;

/** @typedef {{status: Status, at: number}} Report */

export const monitor = {
  /** The latest of each replica, by node. Without a cluster the name is empty. @type {Map<string, Report>} */
  reports: new Map(),
  /** Why the last poll gave no status. @type {Problem | null} */
  problem: null,
  /** Likewise for the metrics. @type {Problem | null} */
  metricsProblem: null,
  /** It fires "change" after each poll. */
  events: new EventTarget(),
};

/** By the millisecond in which the process started. @type {Map<number, Sample[]>} */
const histories = new Map();
let polling = new AbortController();

/** The samples of the process that gave this status. @param {Status} status */
export const samplesOf = (status) => histories.get(Date.parse(status.started_at)) ?? [];

/** The replicas that are running but have not answered this page, and whose own troubles it therefore cannot see. */
export function unheard() {
  const running = (latestStatus()?.peers ?? []).filter(isRunning);
  return running.flatMap(({ node }) => (node && !monitor.reports.has(node) ? [node] : []));
}

/** @param {Peer} peer */
export const isRunning = ({ state }) => state === "up" || state === "draining";

/** @returns {Status | undefined} */
export const latestStatus = () => [...monitor.reports.values()].sort((a, b) => b.at - a.at)[0]?.status;

/** @param {Status} status */
function keepStatus(status) {
  const at = Date.now();
  const freshFor = EVERY * TURNS * (status.peers.length + 1);
  monitor.reports.set(status.node ?? "", { status, at });
  for (const [node, report] of monitor.reports) if (at - report.at > freshFor) monitor.reports.delete(node);
}

/** @param {Sample} sample */
function keepSample(sample) {
  const start = Math.round((sample.totals.get("start_time_seconds") ?? 0) * 1000);
  const earlier = histories.get(start) ?? [];
  if (earlier.length) noteIncreases(earlier[earlier.length - 1], sample);
  histories.set(start, [...earlier, sample]);
  for (const [key, samples] of histories) {
    const recent = samples.filter(({ at }) => at <= sample.at && sample.at - at <= HISTORY);
    if (recent.length) histories.set(key, recent);
    else histories.delete(key);
  }
}

/**
 * The requests go one after the other, so that they can share a connection and with it a replica. Their order is
 * random, or a balancer that deals requests in turn could give one replica every status and another every scrape.
 * @param {AbortSignal} stopped
 */
async function readHealth(stopped) {
  const steps = /** @type {const} */ ([
    ["problem", "/v1/status", (/** @type {string} */ text) => keepStatus(JSON.parse(text))],
    ["metricsProblem", "/metrics", (/** @type {string} */ text) => keepSample(parse(text, Date.now()))],
  ]);
  for (const [problem, path, keep] of Math.random() < 0.5 ? steps : steps.toReversed()) {
    try {
      keep(await requestText("GET", path, { signal: stopped, patience: PATIENCE }));
      monitor[problem] = null;
    } catch (error) {
      if (stopped.aborted) return;
      monitor[problem] = asProblem(error);
    }
  }
}

const isForbidden = () => monitor.problem?.code === "forbidden";

/** @param {AbortSignal} stopped @param {number} round */
async function poll(stopped, round) {
  if (round % POLLS_PER_ACCESS === 0 || !access.known) await refreshAccess(stopped);
  // Asking again for what is forbidden would only add to the gateway's count of errors.
  if (!isForbidden() || access.known?.monitor) await readHealth(stopped);
  if (stopped.aborted) return;
  if (isForbidden()) monitor.reports.clear();
  setTimeout(poll, EVERY, stopped, round + 1);
  monitor.events.dispatchEvent(new Event("change"));
}

/** Stops, and forgets everything. */
export function stopMonitor() {
  polling.abort();
  access.known = null;
  histories.clear();
  monitor.reports.clear();
  monitor.problem = monitor.metricsProblem = null;
}

/** Resolves after the first poll. */
export function startMonitor() {
  stopMonitor();
  polling = new AbortController();
  return poll(polling.signal, 0);
}
