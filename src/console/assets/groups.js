// The groups of an ordered queue: a card on the queue's page, a view to search them in, and unblocking one.

/** @import {Action} from "./actions.js" */
/** @import {BusyGroup, Content, Queue, Tone, View} from "./types.js" */
/** @import {Column} from "./widgets.js" */
import { mayOn } from "./access.js";
import { actor } from "./actions.js";
import { request, segment } from "./api.js";
import { body, headers, properties } from "./content.js";
import { el } from "./dom.js";
import { field, input, searchForm, select } from "./fields.js";
import { bytes, count, cut, moment, plural } from "./format.js";
import { detailsColumn, pager } from "./listing.js";
import { region } from "./region.js";
import { results } from "./results.js";
import { guard } from "./search.js";
import { badge, button, card, empty, facts, go, heading, href, linkButton, notice, table } from "./widgets.js";

/** The share of a limit from which a window hardly grows any more. */
const NEARLY_FULL = 0.85;

/** @type {Map<string, [Tone, string]>} */
const STATES = new Map([
  ["blocked", ["warn", "Blocked"]],
  ["in-flight", ["plain", "In flight"]],
  ["waiting", ["plain", "Waiting"]],
]);

/** @type {Action} */
const RETRYING = { verb: "Retry", done: "Its backoff has ended", noun: "message", effect: "Its backoff ends, and the next pull can get it." };
/** @type {Action} */
const REJECTING = {
  verb: "Dead-letter",
  done: "It is a dead letter",
  noun: "message",
  effect: "The group goes on with its next message. If you redrive this one later, it comes after those, out of order.",
  destructive: true,
};

/**
 * @typedef {object} Context
 * @property {string} queue
 * @property {string | undefined} broker
 * @property {ReturnType<typeof actor>["act"] | false} act False if the token may not manage the queue.
 * @property {AbortSignal} left
 */

/** @param {string} queue @param {string} group */
const pathOf = (queue, group) => `/v1/queues/${segment(queue)}/groups/${segment(group)}`;

/** @param {BusyGroup} listed @param {Context} context */
function firstMessage({ group, id }, { queue, broker, left }) {
  if (!group) return el("p", { class: "muted" }, "A message with no group holds up no other, and cannot be opened here.");
  return region(left, async (signal) => {
    /** @type {{message: Content}} */
    const { message } = await request("GET", pathOf(queue, group), { query: { broker }, signal });
    if (message.id !== id) return notice("warn", "The group has another first message by now", "Refresh the list.");
    const about = [el("h3", {}, "Message"), facts(properties(message)), el("h3", {}, "Headers"), headers(message)];
    return el("div", { class: "halves" }, el("div", {}, about), el("div", {}, el("h3", {}, "Body"), body(message)));
  }).element;
}

/** The gateway refuses either if the group has another first message by then. @param {BusyGroup} listed @param {Context} context */
function unblocking({ group, id, state, reason, failing_since: since }, { queue, broker, act }) {
  if (!act || !group || state === "in-flight" || !(since || state === "blocked")) return null;
  /** @type {[string, string][]} */
  const scope = [["Queue", queue], ["Message", id ?? ""], ["Last failure", reason ?? ""]];
  /** @param {Action} action @param {string} route @param {object} body */
  const run = (action, route, body) =>
    act({ ...action, scope }, `the first message of group ${group}`, async () => {
      await request("POST", `${pathOf(queue, group)}/${route}`, { query: { broker }, body });
      return { count: 1, title: action.done };
    });
  const retry = state === "blocked" && button("Retry now", () => run(RETRYING, "retry", { id }));
  return el("div", { class: "buttons" }, retry, button("Dead-letter", () => run(REJECTING, "reject", { id, reason }), "danger"));
}

/** @param {BusyGroup[]} listed @param {Context} context */
function groupTable(listed, context) {
  const name = (/** @type {BusyGroup} */ { group, id }) => [
    group ?? el("span", { class: "muted" }, "none"),
    id && el("p", { class: "mono" }, el("a", { href: href("find", { q: id, queue: context.queue, broker: context.broker }) }, id)),
  ];
  const failure = (/** @type {BusyGroup} */ { reason, failing_since: since }) => [
    cut(reason ?? "", 140),
    since && el("p", { class: "muted" }, `Failing since ${moment(since)}`),
  ];
  /** @type {Column<BusyGroup>[]} */
  const columns = [
    { title: "Group, first message", kind: "name", cell: name },
    { title: "State", cell: (it) => badge(...(STATES.get(it.state) ?? ["plain", it.state])) },
    { title: "Messages", kind: "number", cell: (it) => count(it.messages) },
    { title: "Attempt", kind: "number", cell: (it) => count(it.attempt) },
    { title: "Last failure", kind: "text", cell: failure },
    { title: "Next attempt", cell: (it) => it.retry_at && moment(it.retry_at) },
    { title: "", kind: "end", cell: (it) => unblocking(it, context) },
  ];
  return table([...columns, detailsColumn((/** @type {BusyGroup} */ it) => firstMessage(it, context), columns.length + 1)], listed);
}

/** @param {Queue} queue @param {Context} context */
export function groupCard({ window: held }, context) {
  const search = linkButton("Search the groups", href("groups", { queue: context.queue, broker: context.broker }));
  const footer = (/** @type {string} */ words) => el("div", { class: "pager" }, el("p", { class: "muted" }, words), search);
  if (!held) return card("Groups", footer("No replica that answers is consuming it."));
  const [busy, shown] = [held.groups_blocked + held.groups_in_flight, held.busy_groups.length];
  const isFull = Math.max(held.messages / held.max_messages, held.bytes / held.max_bytes) >= NEARLY_FULL;
  return card(
    "Groups",
    isFull && notice("warn", "The window is nearly full", "Groups whose messages are behind it must wait."),
    held.overflow > 0 &&
      notice("warn", "Large messages overfilled the window", `${count(held.overflow)} of its messages wait until the queue has no lease.`),
    facts([
      ["Owner", held.owner],
      ["Window", `${count(held.messages)} of ${count(held.max_messages)} messages, ${bytes(held.bytes)} of ${bytes(held.max_bytes)}`],
      ["Groups in it", count(held.groups)],
      ["In flight", count(held.groups_in_flight)],
      ["Blocked", count(held.groups_blocked)],
    ]),
    shown > 0 && groupTable(held.busy_groups, context),
    footer(shown < busy ? `Showing the first ${count(shown)} of ${count(busy)} that are blocked or in flight.` : ""),
  );
}

/** @type {View} */
export function groups(params, left) {
  const { queue = "", broker, state, q: contains, cursor } = Object.fromEntries(params);
  const list = region(left, async (signal) => {
    /** @type {{groups: BusyGroup[], next?: string, total: number, complete: boolean}} */
    const page = await request("GET", `/v1/queues/${segment(queue)}/groups`, { query: { broker, state, contains, cursor }, signal });
    const context = { queue, broker, left, act: (await mayOn(["manage"], { broker, queue })) && act };
    const none = empty("No group matches", state === "blocked" ? "A group is blocked only during a backoff. Try the state Failing." : "");
    return [
      !page.complete && notice("warn", "This is not all", "The queue has more messages than its window. Groups that are only behind that are missing."),
      page.groups.length ? el("div", { class: "card" }, groupTable(page.groups, context)) : none,
      pager("groups", params, page.next, `Showing ${count(page.groups.length)} of ${plural(page.total, "group")}, by name`),
    ];
  });
  const { act } = actor(left, list.reload);
  /** @type {[string, string][]} */
  const states = [...STATES].map(([name, [, label]]) => [name, label]);
  const form = searchForm(
    (values) => go("groups", { queue, broker, ...values }),
    field("Name contains", input("q", contains, { type: "search" }), "wide"),
    field("State", select("state", [["", "any"], ["failing", "Failing"], ...states], state), "narrow"),
    el("button", {}, "Search"),
  );
  const { bar, guarded, refresh } = guard(form, list);
  const about = ["Each waits for its first message. See also ", el("a", { href: href("queue", { name: queue, broker }) }, "the queue"), "."];
  return [heading(`Groups of ${queue}`, about, button("Refresh", refresh)), bar, results, guarded];
}
