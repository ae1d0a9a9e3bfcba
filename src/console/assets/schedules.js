// The recurring schedules, a page at a time, with pausing and deleting them.

/** @import {Action} from "./actions.js" */
/** @import {Schedule, View} from "./types.js" */
import { may } from "./access.js";
import { actor } from "./actions.js";
import { request, segment } from "./api.js";
import { destination } from "./content.js";
import { el } from "./dom.js";
import { brokerField, field, input, searchForm } from "./fields.js";
import { count, moment, plural, sentence } from "./format.js";
import { detailsColumn, pager } from "./listing.js";
import { region } from "./region.js";
import { results } from "./results.js";
import { badge, button, empty, facts, go, heading, href, table } from "./widgets.js";

const PAGE = "100";
const NOUN = "schedule";
/** @type {Action} */
const PAUSING = { verb: "Pause", done: "Paused", noun: NOUN, effect: "What would occur during the pause is never published." };
/** @type {Action} */
const RESUMING = { verb: "Resume", done: "Resumed", noun: NOUN, effect: "It goes on with its next occurrence." };
/** @type {Action} */
const DELETING = { verb: "Delete", done: "Deleted", noun: NOUN, effect: "The messages that it has published stay. This cannot be undone.", destructive: true };

/** @param {Schedule} schedule */
function title({ name, state, problem }) {
  return [name, state !== "active" && [" ", badge(state === "paused" ? "warn" : "bad", state)], problem && el("p", { class: "muted" }, sentence(problem))];
}

/** @param {Schedule} schedule */
function lastOutcome({ last }) {
  if (!last) return el("span", { class: "muted" }, "none yet");
  const { time, id, state, error } = last;
  const outcome = state === "parked" ? badge("warn", state) : state;
  return [moment(time), " ", id ? el("a", { href: href("message", { id }) }, outcome) : outcome, error && el("p", { class: "muted" }, sentence(error))];
}

/** @type {View} */
export function schedules(params, signal) {
  const { broker, q: contains, cursor } = Object.fromEntries(params);

  /** @param {Action} action @param {string} name @param {string} method @param {string} route */
  function change(action, name, method, route) {
    const call = () => request(method, `/v1/schedules/${segment(name)}${route}`, { query: { broker } });
    const run = () => act(action, name, () => call().then(() => ({ count: 1, title: action.done })));
    return button(action.verb, run, action.destructive ? "danger" : undefined);
  }

  /** @param {Schedule} schedule */
  function details({ name, message, configured, token, paused, paused_by: pausedBy, next }) {
    const toggle = paused ? change(RESUMING, name, "POST", "/resume") : change(PAUSING, name, "POST", "/pause");
    const list = facts([
      ["Set by", configured ? "the config file" : token && `token ${token}`],
      ["Paused by", pausedBy],
      ["Next times", next.length > 0 && next.map((time) => el("div", {}, moment(time)))],
      ["Message", el("code", {}, JSON.stringify(message))],
    ]);
    return el("div", { class: "stack" }, list, may("manage") && el("div", { class: "buttons" }, toggle, !configured && change(DELETING, name, "DELETE", "")));
  }

  const { element, reload } = region(signal, async (signal) => {
    const load = (/** @type {string | undefined} */ max) => request("GET", "/v1/schedules", { query: { broker, contains, cursor, max }, signal });
    /** The gateway's limit on a page may be lower. @type {{schedules: Schedule[], total: number, next?: string}} */
    const page = await load(PAGE).catch((error) => (error?.code === "invalid-request" ? load(undefined) : Promise.reject(error)));
    if (!page.total) return empty(contains ? "No schedule's name contains that" : "No schedules to show", ["Make one with ", el("code", {}, "consign schedules set"), ", or in the config file."]);
    const list = table(
      [
        { title: "Schedule", kind: "name", cell: title },
        { title: "When", kind: "text", cell: (it) => [el("code", {}, it.cron), " ", it.timezone] },
        { title: "Sent to", kind: "text", cell: (it) => destination(it.message) },
        { title: "Next", kind: "time", cell: (it) => it.next[0] && moment(it.next[0]) },
        { title: "Last", kind: "text", cell: lastOutcome },
        detailsColumn(details, 6),
      ],
      page.schedules.map((it) => ({ ...it, id: it.name })),
    );
    return [el("div", { class: "card" }, list), pager("schedules", params, page.next, `Showing ${count(page.schedules.length)} of ${plural(page.total, NOUN)}, by name`)];
  });
  const { act } = actor(signal, reload);
  const brokers = brokerField(broker);
  const filter = field("Name contains", input("q", contains, { type: "search" }));
  const bar = searchForm((values) => go("schedules", values), filter, brokers, el("button", {}, "Show"));
  brokers?.addEventListener("change", () => bar.requestSubmit());
  return [heading("Recurring schedules", "Messages that are published again and again.", button("Refresh", reload)), bar, results, element];
}
