// The messages that the gateway holds: parked, overdue and pending. The scheduled ones have a page of their own.

/** @import {Choices} from "./search.js" */
/** @import {Message, Page, View} from "./types.js" */
/** @import {Column} from "./widgets.js" */
import { permitted } from "./access.js";
import { CANCELLING, actor, cancelEach } from "./actions.js";
import { request } from "./api.js";
import { destination } from "./content.js";
import { el } from "./dom.js";
import { anyBrokerField, input } from "./fields.js";
import { cut, moment, plural } from "./format.js";
import { outages } from "./health.js";
import { FIRST_PAGE, listing, messagePager } from "./listing.js";
import { region } from "./region.js";
import { results } from "./results.js";
import { retryEach, retryMatches, retrying } from "./retry.js";
import { PROPERTIES, filtersOf, scopeOf, search } from "./search.js";
import { button, empty, heading, href, linkButton, notice } from "./widgets.js";

const STATES = new Map([
  ["parked", "Every attempt to send these failed. Mend the cause and retry them, or cancel them."],
  ["overdue", "These are tracked, and no ack came in time. They may be lost, or still in their queue."],
  ["pending", "These wait for the broker, or for their next attempt. The gateway sends them by itself."],
]);

/** @type {Choices} */
const CHOICES = [...PROPERTIES, ["queue", "Queue"], ["exchange", "Exchange"]];

/** @param {Message} message */
function reason({ state, last_error: error, overdue_at: due, broker_problem: problem }) {
  if (problem) return problem;
  if (state === "overdue" && due) return `no ack by ${moment(due)}`;
  return error ? cut(error, 200) : "no answer from the broker yet";
}

/** @type {Column<Message>[]} */
const COLUMNS = [
  { title: "Message", kind: "id mono", cell: ({ id }) => el("a", { href: href("message", { id }) }, id) },
  { title: "Accepted", kind: "time", cell: (it) => moment(it.accepted_at) },
  { title: "Sent to", kind: "text", cell: (it) => [destination(it), it.broker !== "default" && ` on ${it.broker}`] },
  { title: "Attempts", kind: "number", cell: (it) => String(it.attempts) },
  { title: "Reason", kind: "text", cell: reason },
];

/** @type {View} */
export function journal(params, signal) {
  const { state: wanted, broker, cursor, local } = Object.fromEntries(params);
  const state = STATES.has(wanted) ? wanted : "parked";
  const filters = filtersOf(params, CHOICES);
  const filtered = Object.keys(filters).length > 0;
  const changed = (/** @type {Record<string, string>} */ change) =>
    href("journal", { ...Object.fromEntries(params), ...FIRST_PAGE, ...change });
  const remedy = (/** @type {string} */ code) =>
    code === "peer-unavailable" && linkButton("Show one replica's messages", changed({ local: "true" }));
  const scope = scopeOf(params, CHOICES, { Broker: broker });
  const retry = { ...retrying(state), scope };
  const list = region(signal, load, { remedy });
  const { act, countMatches } = actor(signal, list.reload);

  async function retryAll() {
    const counted = await countMatches("retry", broker, { ...filters, state });
    if (!counted) return;
    const what = `all ${plural(counted.count, `${filtered ? "matching " : ""}${state} message`)}`;
    const effect = `This covers every page, and only the messages that were counted. ${retry.effect}`;
    await act({ ...retry, effect }, what, () => retryMatches(filters, broker, { state, snapshot: counted.snapshot }));
  }

  /** @param {AbortSignal} signal */
  async function load(signal) {
    /** @type {Page<Message>} */
    const page = await request("GET", "/v1/messages", { query: { ...filters, state, broker, cursor, local, count: "true" }, signal });
    const allowed = await permitted(["manage"], page.messages);
    const actions = /** @type {const} */ ([[retry, retryEach], [{ ...CANCELLING, scope }, cancelEach]]).map(([action, change]) => ({
      ...action,
      run: (/** @type {Message[]} */ chosen) => act(action, plural(chosen.length, `${state} message`), () => change(chosen.map((it) => it.id))),
    }));
    const forAll = Boolean(page.next || cursor) && !local && button(filtered ? "Retry all matching" : "Retry all", retryAll);
    const none = page.next
      ? empty("None found so far", "The search goes on with the next page.")
      : filtered
        ? empty(`No ${state} message matches`, "A search needs the whole value, exactly.")
        : empty(`No ${cursor ? "more " : ""}${state} messages`, "This covers the destinations that the token may inspect.");
    const shown = page.messages.length ? listing(page.messages, { columns: COLUMNS, actions, forAll, allowed }) : none;
    return [shown, messagePager("journal", params, page)];
  }

  const tabs = [...STATES.keys()].map((it) => el("a", { href: changed({ state: it }), "aria-current": it === state && "true" }, it));
  const kept = Object.entries({ state, local }).map(([name, value]) => input(name, value, { type: "hidden" }));
  const everywhere = linkButton("Show every replica's", changed({ local: "" }));
  const { bar, guarded, refresh } = search("journal", params, CHOICES, [kept, anyBrokerField(broker)], list);
  return [
    heading("Journal", STATES.get(state), button("Refresh", refresh)),
    el("nav", { class: "tabs states", "aria-label": "State" }, tabs),
    bar,
    local && notice("warn", "Only one replica's messages", "These are from the replica that answered. Others may hold more.", everywhere),
    outages(signal),
    results,
    guarded,
  ];
}
