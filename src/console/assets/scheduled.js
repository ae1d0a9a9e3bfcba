// The delayed messages that are not due yet, and cancelling them.

/** @import {Action} from "./actions.js" */
/** @import {Choices} from "./search.js" */
/** @import {Message, Page, View} from "./types.js" */
/** @import {Column} from "./widgets.js" */
import { permitted } from "./access.js";
import { WITHDRAWING, actor, cancelEach, changeMatches } from "./actions.js";
import { request } from "./api.js";
import { destination } from "./content.js";
import { el } from "./dom.js";
import { anyBrokerField, input } from "./fields.js";
import { cut, moment, plural } from "./format.js";
import { outages } from "./health.js";
import { FIRST_PAGE, listing, messagePager } from "./listing.js";
import { region } from "./region.js";
import { results } from "./results.js";
import { PROPERTIES, filtersOf, scopeOf, search } from "./search.js";
import { badge, button, empty, heading, href, linkButton, notice } from "./widgets.js";

/** @type {Choices} */
const CHOICES = [...PROPERTIES, ["queue", "Queue"], ["exchange", "Exchange"]];

/** @type {Column<Message>[]} */
const COLUMNS = [
  { title: "Message", kind: "id mono", cell: ({ id }) => el("a", { href: href("message", { id }) }, id) },
  { title: "Due", kind: "time", cell: (it) => it.deliver_at && moment(it.deliver_at) },
  { title: "State", cell: (it) => (it.state === "scheduled" ? badge("plain", "in the broker") : badge("warn", `${it.state}, not in the broker yet`)) },
  { title: "Sent to", kind: "text", cell: (it) => [destination(it), it.broker !== "default" && ` on ${it.broker}`] },
  { title: "Correlation id", kind: "text", cell: (it) => cut(it.correlation_id ?? "", 80) },
  { title: "Accepted", kind: "time", cell: (it) => moment(it.accepted_at) },
];

/** @type {View} */
export function scheduled(params, signal) {
  const { broker, cursor, state } = Object.fromEntries(params);
  const filters = { ...filtersOf(params, CHOICES), state };
  const filtered = Object.keys(filters).length > 1;
  const changed = (/** @type {string} */ state) => href("scheduled", { ...Object.fromEntries(params), ...FIRST_PAGE, state });
  const remedy = (/** @type {string} */ code) => code === "peer-unavailable" && linkButton("Show those that the broker has", changed("scheduled"));
  /** @type {Action} */
  const cancel = { ...WITHDRAWING, scope: scopeOf(params, CHOICES, { Broker: broker }) };
  const list = region(signal, load, { remedy });
  const { act, countMatches } = actor(signal, list.reload);

  async function cancelAll() {
    const counted = await countMatches("cancel", broker, filters);
    if (!counted) return;
    const effect = `This covers every page, and only the messages that were counted. ${cancel.effect}`;
    await act({ ...cancel, effect }, `all ${plural(counted.count, "matching scheduled message")}`, async () => {
      /** @type {{count: number}} */
      const { count } = await changeMatches("cancel", broker, { ...filters, snapshot: counted.snapshot });
      const rest = counted.count - count;
      if (!rest) return { count };
      return { count, caveat: `It was too late for ${plural(rest, "message")}: due too soon, or gone since the count.` };
    });
  }

  /** @param {AbortSignal} signal */
  async function load(signal) {
    /** @type {Page<Message>} */
    const page = await request("GET", "/v1/messages", { query: { ...filters, broker, cursor, delayed: "true", count: "true" }, signal });
    const allowed = await permitted(["manage", "publish"], page.messages);
    const run = (/** @type {Message[]} */ chosen) =>
      act(cancel, plural(chosen.length, "scheduled message"), () => cancelEach(chosen.map((it) => it.id)));
    const forAll = filtered && Boolean(page.next || cursor) && button("Cancel all matching", cancelAll, "danger");
    const none = page.next
      ? empty("None found so far", "The search goes on with the next page.")
      : filtered
        ? empty("No scheduled message matches", "A search needs the whole value, exactly.")
        : empty("No scheduled messages", "This covers the destinations that the token may inspect, and its own messages.");
    const shown = page.messages.length ? listing(page.messages, { columns: COLUMNS, actions: [{ ...cancel, run }], forAll, allowed }) : none;
    return [shown, messagePager("scheduled", params, page)];
  }

  const { bar, guarded, refresh } = search("scheduled", params, CHOICES, [input("state", state, { type: "hidden" }), anyBrokerField(broker)], list);
  return [
    heading("Scheduled", "Delayed messages that are not due yet.", button("Refresh", refresh)),
    bar,
    state && notice("warn", "Only those that the broker has", "A replica may hold more in its journal.", linkButton("Show all", changed(""))),
    outages(signal),
    results,
    guarded,
  ];
}
