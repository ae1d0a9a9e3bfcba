// A queue's dead letters. Each look reads the whole dead-letter queue, so it happens only when the operator asks.

/** @import {Query} from "./api.js" */
/** @import {Child} from "./dom.js" */
/** @import {Removal} from "./letters.js" */
/** @import {Choices} from "./search.js" */
/** @import {DeadLetter, DeadPage, Reason, View} from "./types.js" */
import { access, mayOn } from "./access.js";
import { actor } from "./actions.js";
import { LONG, request, segment } from "./api.js";
import { el } from "./dom.js";
import { brokerField, field, input, select } from "./fields.js";
import { clock, count, cut, plural } from "./format.js";
import { DISCARDING, NOUN, REDRIVING, letterColumns, letterDetails, nameOf, removeLetters } from "./letters.js";
import { listing } from "./listing.js";
import { remembered } from "./memory.js";
import { DUE, loadQueues, queuePager, queueTable } from "./queues.js";
import { region } from "./region.js";
import { results } from "./results.js";
import { PROPERTIES, filtersOf, scopeOf, search } from "./search.js";
import { button, card, empty, heading, href, linkButton, notice, oldAnswer, table } from "./widgets.js";

const QUEUES_AT_ONCE = 1000;
const REASONS_AT_FIRST = 5;
const CAUSES = ["rejected", "max-deliveries", "lease-expired", "expired", "undeliverable"];
/** @type {Choices} */
const CHOICES = [...PROPERTIES, ["id", "Id"]];

/** Those with the most come first. @param {URLSearchParams} params @param {AbortSignal} signal */
async function queuesWithDead(params, signal) {
  const { broker, cursor } = Object.fromEntries(params);
  const page = await loadQueues({ broker, cursor }, QUEUES_AT_ONCE, signal);
  const queues = page.queues.filter((it) => it.dead).sort((a, b) => b.dead - a.dead);
  const isPartial = page.queues.length < page.total;
  const none = `No ${isPartial ? "queue on this page" : "listed queue"} has dead letters`;
  return [
    queues.length
      ? queueTable(queues, broker, (queue) => el("a", { href: href("dead", { queue, broker }) }, "See dead letters"))
      : empty(none, "To look in another, enter its name."),
    !access.known?.admin && el("p", { class: "muted" }, `Only an admin sees ${DUE}, which has the delayed messages that no queue took.`),
    isPartial && queuePager("dead", params, page, "Looked in"),
  ];
}

/** Quotes a reason whose white space would not show, because another may differ only in that. @param {string} [reason] */
const distinct = (reason = "") => (/^\s|\s$|\s\s|[^\S ]/.test(reason) ? JSON.stringify(reason) : reason);

/** The address of the first page of a search that differs by `change`. @param {URLSearchParams} params @param {Query} change */
const changed = (params, change) => href("dead", { ...Object.fromEntries(params), cursor: "", before: "", ...change });

/** @param {URLSearchParams} params @param {DeadPage} page @param {(reason: Reason) => Child} action */
function byReason(params, { reasons, total }, action) {
  const name = (/** @type {Reason} */ { reason }) =>
    reason.trim() ? el("a", { href: changed(params, { reason }) }, cut(distinct(reason), 200)) : el("span", { class: "muted" }, "none given");
  const list = (/** @type {Reason[]} */ some) =>
    table([{ title: "Letters", kind: "number", cell: (it) => count(it.count) }, { title: "Reason", kind: "text", cell: name }, { title: "", kind: "end", cell: action }], some);
  const rest = reasons.slice(REASONS_AT_FIRST);
  const others = total - reasons.reduce((sum, it) => sum + it.count, 0);
  const element = card(
    "By reason",
    list(reasons.slice(0, REASONS_AT_FIRST)),
    rest.length > 0 && el("details", {}, el("summary", {}, plural(rest.length, "more reason")), list(rest)),
    others > 0 && el("p", { class: "muted" }, `And ${plural(others, NOUN)} with rarer reasons.`),
  );
  element.classList.add("reasons");
  return element;
}

/** @param {URLSearchParams} params @param {DeadPage} page @param {string} order @param {number} at */
function pager(params, { messages, offset, total, truncated, previous, next }, order, at) {
  const range = messages.length ? `${count(offset + 1)}–${count(offset + messages.length)}` : "0";
  const extent = el("strong", {}, `${range} of ${truncated ? "at least " : ""}${count(total)}`);
  return el(
    "div",
    { class: "pager" },
    el("p", {}, extent, el("span", { class: "muted" }, `, ${order} first, as of ${clock(at)}.`)),
    (previous || (!messages.length && total > 0)) && linkButton("First page", changed(params, {})),
    previous && linkButton("Previous page", changed(params, { before: previous })),
    next && linkButton("Next page", changed(params, { cursor: next })),
  );
}

/** @type {View} */
export function dead(params, signal) {
  const { queue, broker, cause, reason, text, cursor, before } = Object.fromEntries(params);
  const order = params.get("order") === "oldest" ? "oldest" : "newest";
  /** @type {Record<string, string>} */
  const filters = { ...filtersOf(params, CHOICES), ...(cause && { cause }), ...(reason && { reason }), ...(text && { text }) };
  const filtered = Object.keys(filters).length > 0;
  /** @type {(query: Query, signal: AbortSignal) => Promise<DeadPage>} */
  const readPage = (query, signal) =>
    request("GET", `/v1/queues/${segment(queue)}/dead`, { query: { ...filters, broker, ...query }, signal, patience: LONG });
  const read = remembered((signal) => readPage({ order, cursor, before }, signal));
  const list = queue
    ? region(signal, load, { waiting: "Reading the dead-letter queue. A long one can take minutes…", costly: true })
    : region(signal, (signal) => queuesWithDead(params, signal));
  const { act, countFirst } = actor(signal, list.reload);

  /** @param {Removal} action @param {string} what @param {{reason?: string, [name: string]: unknown}} selection */
  function remove(action, what, selection) {
    const scope = scopeOf(params, CHOICES, { Broker: broker, Words: text, Cause: cause, Reason: distinct(selection.reason ?? reason) });
    return act({ ...action, scope }, `${what} of ${queue}`, () => removeLetters(action, { queue, broker }, selection));
  }

  /** @param {Removal} action @param {number} listed How many the screen shows. @param {string} [only] A reason. */
  async function removeMany(action, listed, only) {
    const counted = await countFirst(async () => {
      const page = await readPage({ ...(only !== undefined && { reason: only }), max: "1" }, signal);
      // An empty reason cannot go in a query, so it is counted among the others.
      return { ...page, count: only === "" ? (page.reasons.find((it) => it.reason === only)?.count ?? 0) : page.total };
    });
    if (!counted) return;
    const { count: letters, truncated, snapshot } = counted;
    const all = `${truncated ? "the first" : "all"} ${plural(letters, filtered ? `matching ${NOUN}` : NOUN)}`;
    const change = letters === listed ? "" : `The list showed ${count(listed)}, and has changed since. `;
    const effect = `${change}This covers every page, and only the letters that were just counted. ${action.effect}`;
    await remove({ ...action, effect }, only === undefined ? all : plural(letters, NOUN), { reason: only, snapshot });
  }

  /** @param {AbortSignal} signal @returns {Promise<Child>} */
  async function load(signal) {
    const [{ value: page, at, isOld }, mayManage] = await Promise.all([read(signal), mayOn(["manage"], { broker, queue })]);
    const { messages, total, truncated } = page;
    const removals = mayManage ? [REDRIVING, DISCARDING] : [];
    const actions = removals.map((it) => ({
      ...it,
      run: (/** @type {DeadLetter[]} */ chosen) => remove(it, plural(chosen.length, NOUN), { positions: chosen.map((it) => it.position) }),
    }));
    const everything = (/** @type {Removal} */ it) =>
      button(`${it.verb} all${filtered ? " matching" : ""}`, () => removeMany(it, total), it.destructive ? "danger" : undefined);
    const redriveGroup = (/** @type {Reason} */ { reason, count: letters }) =>
      mayManage && button(`Redrive ${count(letters)}`, () => removeMany(REDRIVING, letters, reason), "quiet");
    const forAll = (total > messages.length || truncated) && removals.map(everything);
    const isMixed = messages.some(({ death }) => death.queue && death.queue !== queue);
    const columns = letterColumns(text ?? "", isMixed && ((it) => it.death.queue));
    const none = total
      ? empty("No more dead letters", "The others are on other pages.")
      : filtered
        ? empty("No dead letter matches", "Each of the words must occur, and an exact value must be whole.")
        : empty("No dead letters", `Messages that fail for good in ${queue} show here.`);
    return [
      isOld && oldAnswer(at, list.reload),
      truncated && notice("warn", "This is not all", "The dead-letter queue is too long to read to its end."),
      !reason && total > 1 && byReason(params, page, redriveGroup),
      messages.length > 0 && pager(params, page, order, at),
      messages.length ? listing(messages, { columns, actions, forAll, nameOf, details: letterDetails }) : none,
      (!messages.length || total > messages.length) && pager(params, page, order, at),
    ];
  }

  const causes = [...new Set(["", ...CAUSES, cause ?? ""])];
  const fields = [
    field("Queue", input("queue", queue, { required: true })),
    brokerField(broker),
    field("Words", input("text", text, { type: "search", placeholder: "in the body or the reason" }), "wide"),
    field("Cause", select("cause", causes.map((it) => [it, it || "any"]), cause), "narrow"),
    field("Order", select("order", [["", "newest first"], ["oldest", "oldest first"]], order), "narrow"),
    input("reason", reason, { type: "hidden" }),
  ];
  const about = ["Messages that consumers gave up on. To search those of every queue, use ", el("a", { href: href("find") }, "Find"), "."];
  const { bar, guarded, refresh } = search("dead", params, CHOICES, fields, list);
  return [
    heading(queue ? `Dead letters of ${queue}` : "Dead letters", about, button("Refresh", refresh)),
    bar,
    reason && notice("plain", "Only this reason", cut(distinct(reason), 500), linkButton("Show every reason", changed(params, { reason: "" }))),
    results,
    guarded,
  ];
}
