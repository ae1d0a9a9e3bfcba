// The queues and their depths, a page at a time. They are not polled, because each look costs the broker two calls a queue.

/** @import {Query} from "./api.js" */
/** @import {Child} from "./dom.js" */
/** @import {Queue, QueuePage, View} from "./types.js" */
import { access, may } from "./access.js";
import { LONG, asProblem, request } from "./api.js";
import { el } from "./dom.js";
import { brokerField, field, input, searchForm } from "./fields.js";
import { count, plural, span } from "./format.js";
import { pager } from "./listing.js";
import { region } from "./region.js";
import { badge, button, empty, go, heading, href, linkButton, notice, table, trouble } from "./widgets.js";

/** The gateway's own queue, which is listed while it has dead letters. */
export const DUE = "consign.due";
const PAGE = 100;
const UNKNOWN = "?";
export const INCOMPLETE = "A running gateway has not said what it holds, so the counts may be too low.";

/**
 * One page, by name. It is smaller than `max` if the gateway's limit on a page is lower.
 * @param {Query} query @param {number} max @param {AbortSignal} [signal] @returns {Promise<QueuePage>}
 */
export async function loadQueues(query, max, signal) {
  try {
    return await request("GET", "/v1/queues", { query: { ...query, max: String(max) }, signal, patience: max > PAGE ? LONG : undefined });
  } catch (error) {
    if (max === 1 || asProblem(error).code !== "invalid-request") throw error;
    return loadQueues(query, Math.ceil(max / 10), signal);
  }
}

/** @param {Queue} queue @param {"ready" | "consumers"} name */
export const countOf = (queue, name) => (queue.uncounted || !queue.exists ? UNKNOWN : count(queue[name]));

/** @param {Queue} queue */
export function oldestAge({ oldest_age_seconds: seconds }) {
  return typeof seconds === "number" ? span(seconds * 1000) : UNKNOWN;
}

/** @param {Queue} queue @param {string | undefined} broker */
export function deadCount({ name, dead, dead_shared: shared }, broker) {
  return [trouble(dead, href("dead", { queue: name, broker })), shared && el("span", { class: "muted" }, "\u00a0shared")];
}

/**
 * @param {Queue[]} queues @param {string | undefined} broker
 * @param {(queue: string) => Child} link What ends each row.
 */
export function queueTable(queues, broker, link) {
  const terms = (/** @type {Queue} */ { policy }) =>
    `${plural(policy.max_deliveries, "attempt")}, ${policy.visibility} lease${policy.track ? `, tracked ${policy.track}` : ""}`;
  const title = (/** @type {Queue} */ { name, exists, paused, ordered, policy, window: held }) => [
    el("a", { href: href("queue", { name, broker }) }, name),
    !exists && [" ", badge("bad", "missing")],
    paused && [" ", badge("warn", "paused")],
    ordered && [" ", badge("plain", "ordered")],
    policy.push && [" ", badge("plain", "push")],
    Boolean(held?.groups_blocked) && [" ", badge("warn", plural(held?.groups_blocked ?? 0, "blocked group"))],
    !held?.groups_blocked && held?.failing_since && [" ", badge("warn", "failing group")],
    name === DUE && el("p", { class: "muted" }, "Delayed messages that no queue took"),
  ];
  const list = table(
    [
      { title: "Queue", kind: "name", cell: title },
      { title: "Ready", kind: "number", cell: (it) => countOf(it, "ready") },
      { title: "Leased", kind: "number", cell: (it) => count(it.leased) },
      { title: "Retrying", kind: "number", cell: (it) => count(it.retrying) },
      { title: "Dead", kind: "number", cell: (it) => deadCount(it, broker) },
      { title: "Oldest", kind: "number time", cell: oldestAge },
      { title: "Consumers", kind: "number", cell: (it) => countOf(it, "consumers") },
      { title: "Policy", kind: "muted", cell: terms },
      { title: "", kind: "end", cell: (it) => link(it.name) },
    ],
    queues,
  );
  return el("div", { class: "card" }, list);
}

/** @param {string} view @param {URLSearchParams} params @param {QueuePage} page @param {string} words What comes before the count. */
export function queuePager(view, params, { queues, total, next }, words) {
  return pager(view, params, next, `${words} ${count(queues.length)} of ${plural(total, "queue")}, by name`);
}

/** @type {View} */
export function queues(params, signal) {
  const { broker, q: contains, cursor } = Object.fromEntries(params);
  const { element, reload } = region(signal, async (signal) => {
    const page = await loadQueues({ broker, contains, cursor }, PAGE, signal);
    if (!page.total) return empty(contains ? "No queue's name contains that" : "No queues to show", page.note);
    // Only an admin is known to publish to every queue. For another token, the queue's page has the link.
    const send = (/** @type {string} */ queue) => access.known?.admin && queue !== DUE && el("a", { href: href("send", { queue, broker }) }, "Send a test");
    const list = queueTable(page.queues, broker, send);
    return [page.queues.some((it) => it.incomplete) && notice("warn", "Some counts are incomplete", INCOMPLETE), list, queuePager("queues", params, page, "Showing")];
  });
  const create = may("manage") && linkButton("New queue", href("new-queue", { broker }));
  const tools = el("div", { class: "buttons" }, create, button("Refresh", reload));
  const filter = field("Name contains", input("q", contains, { type: "search" }));
  const brokers = brokerField(broker);
  const bar = searchForm((values) => go("queues", values), filter, brokers, el("button", {}, "Show"));
  brokers?.addEventListener("change", () => bar.requestSubmit());
  return [heading("Queues", "What is waiting, being worked on, and dead.", tools), bar, element];
}
