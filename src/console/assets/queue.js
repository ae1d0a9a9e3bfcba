// One queue: its state, settings, bindings, policy and tags.
// It is never polled, because each look keeps a classic queue with `x-expires` from expiring.

/** @import {Action} from "./actions.js" */
/** @import {Queue, View} from "./types.js" */
import { mayOn } from "./access.js";
import { actor, failed } from "./actions.js";
import { asProblem, request, segment } from "./api.js";
import { el, fill } from "./dom.js";
import { form } from "./fields.js";
import { clock, count, moment, plural } from "./format.js";
import { groupCard } from "./groups.js";
import { draft, forgetDrafts } from "./memory.js";
import { policyFields, tagFields } from "./queue-fields.js";
import { DUE, INCOMPLETE, countOf, deadCount, oldestAge } from "./queues.js";
import { region } from "./region.js";
import { begin, dismissResults, results } from "./results.js";
import { badge, button, card, facts, heading, href, linkButton, notice, table } from "./widgets.js";

const NOUN = "queue";
/** @type {Action} */
const PAUSING = { verb: "Pause", done: "Paused", noun: NOUN, effect: "Its pulls come back empty. Publishing and settling go on." };
/** @type {Action} */
const RESUMING = { verb: "Resume", done: "Resumed", noun: NOUN, effect: "Consumers get its messages again." };

const AMQP_HELD = "So do the messages that AMQP consumers hold without an ack, which cannot be counted.";

/**
 * How many of a queue's messages are in the journal in one state, in words.
 * @param {Record<string, string | undefined>} query @param {AbortSignal} signal
 */
async function inJournal(query, signal) {
  try {
    const page = await request("GET", "/v1/messages", { query: { ...query, max: "1", count: "true" }, signal });
    return `${page.total_truncated ? "at least " : ""}${count(page.total)}`;
  } catch (error) {
    return `an unknown number (${asProblem(error).message})`;
  }
}

/** @param {{queue: Queue, pending: string, parked: string}} counted @returns {Action} */
function deleting({ queue, pending, parked }) {
  const returns = queue.configured ? " The config file lists it, so the gateway may declare it again, empty." : "";
  const effect = `Its bindings and its ready, leased, retrying and scheduled messages go with it, and any that come before you confirm. ${AMQP_HELD} This cannot be undone.${returns}`;
  const kept = (/** @type {string} */ counted) => (counted === "0" ? "" : `${counted}, which stay in the journal and have no queue to go to`);
  const atLeast = queue.incomplete ? "at least " : "";
  /** @type {[string, string][]} */
  const scope = [
    ["Ready", atLeast + countOf(queue, "ready")],
    ["Leased", atLeast + count(queue.leased)],
    ["Retrying", atLeast + count(queue.retrying)],
    ["Scheduled", atLeast + count(queue.scheduled)],
    ["Pending", kept(pending)],
    ["Parked", kept(parked)],
    ["Consumers", countOf(queue, "consumers")],
    ["Dead letters", queue.dead ? `${count(queue.dead)}, which are kept` : ""],
    ["Counted", `at ${clock(Date.now())}${queue.incomplete ? `. ${INCOMPLETE}` : ""}`],
  ];
  return { verb: "Delete", done: "Deleted", noun: NOUN, effect, scope, destructive: true };
}

/** @param {Record<string, unknown>} [values] */
const json = (values = {}) => Object.keys(values).length > 0 && el("code", {}, JSON.stringify(values));

/** @param {Queue} queue @param {string | undefined} broker */
function messages(queue, broker) {
  const oldest = queue.oldest_age_seconds ? `up to about ${oldestAge(queue)}` : oldestAge(queue);
  const list = facts([
    ["Ready", countOf(queue, "ready")],
    ["Leased", count(queue.leased)],
    ["Retrying", count(queue.retrying)],
    ["Scheduled", el("a", { href: href("scheduled", { by: "queue", value: queue.name, broker }) }, count(queue.scheduled))],
    ["Dead", deadCount(queue, broker)],
    ["Oldest age", oldest],
    ["Consumers", countOf(queue, "consumers")],
    ["As of", clock(Date.now())],
    ["Note", queue.incomplete && INCOMPLETE],
  ]);
  return card("Messages", list);
}

/** @param {Queue} queue */
function settings(queue) {
  const sources = [queue.configured && "the config file", queue.cataloged && "the catalog"].filter(Boolean);
  const isRenewed = queue.type === "classic" && "x-expires" in (queue.arguments ?? {});
  const list = facts([
    ["Listed in", sources.join(" and ") || "neither the config file nor the catalog"],
    ["Type", queue.type ?? "unknown, because someone else declared it"],
    ["Order", queue.ordered && "by group"],
    ["Max length", queue.max_length !== undefined && count(queue.max_length)],
    ["Message TTL", queue.message_ttl],
    ["Arguments", json(queue.arguments)],
    ["SQS attributes", json(queue.sqs)],
    ["Expiry", isRenewed && "Opening or refreshing this page counts as a use, and delays it."],
  ]);
  return card("Settings", list);
}

/** @param {Queue} queue */
function pushCard({ policy: { push }, push_status: status }) {
  if (!push || !status) return null;
  const { state, problem, problem_since: since, paused_until: until, last_answer: last } = status;
  const list = facts([
    ["Endpoint", push.endpoint],
    ["Path", push.path],
    ["State", badge(problem ? "bad" : state === "running" ? "good" : "plain", state)],
    ["Problem", problem && `${problem}${since ? `, since ${moment(since)}` : ""}`],
    ["Next request", until && `not before ${moment(until)}`],
    ["In flight", state !== "unknown" && `${count(status.in_flight)} of ${count(status.concurrency)}`],
    ["Replica", status.replica],
    ["Last answer", last ? `${last.detail}, at ${moment(last.at)}` : "none that the gateway remembers"],
  ]);
  return card("Push", list);
}

/** @param {Queue} queue */
function bindings({ bindings: all = [] }) {
  const list = table(
    [
      { title: "Exchange", kind: "name", cell: (it) => it.exchange },
      { title: "Routing key", kind: "text mono", cell: (it) => it.routing_key },
      { title: "Arguments", kind: "text", cell: (it) => json(it.arguments) },
    ],
    all,
  );
  return card("Bindings", all.length ? list : el("p", { class: "muted" }, "None that the gateway knows of and the token may see."));
}

/**
 * A refusal leaves the form as it is.
 * @param {Queue} queue @param {boolean} locked @param {(changes: object) => Promise<void>} save
 */
function editor(queue, locked, save) {
  const drafted = draft().size;
  const [policy, tags] = [policyFields(queue, locked), tagFields(queue, locked)];
  const outcome = el("div", { class: "problems outcome", role: "status" });
  let busy = false;
  async function submit() {
    if (busy || locked) return;
    busy = true;
    dismissResults();
    try {
      const changes = { ...policy.changes(), ...tags.changes() };
      const hasChanges = Object.keys(changes).length > 0;
      fill(outcome, notice("plain", hasChanges ? "Working…" : "Nothing has changed"));
      if (hasChanges) await save(changes);
    } catch (error) {
      if (outcome.isConnected) fill(outcome, failed(error));
      else begin(`Save ${queue.name}`)(failed(error));
    }
    outcome.scrollIntoView({ block: "nearest" });
    busy = false;
  }
  const hint = el("p", { class: "muted" }, "Empty a field to put it back to its default.");
  const element = form(
    "card stack",
    submit,
    el("div", {}, el("h2", {}, "Policy"), policy.element),
    el("div", {}, el("h2", {}, "Tags"), tags.element),
    !locked && el("div", { class: "buttons" }, el("button", { class: "primary" }, "Save"), hint),
    outcome,
  );
  fill(
    outcome,
    draft().size < drafted && notice("warn", "Some of what you typed was dropped", "Someone has changed those fields since."),
    draft().size > 0 && notice("warn", "This form has changes that are not saved", "Refresh drops them."),
  );
  return element;
}

/** @type {View} */
export function queue(params, signal) {
  const { name = "", broker } = Object.fromEntries(params);
  /** @param {string} method @param {string} [rest] @param {import("./api.js").Options} [options] */
  const call = (method, rest = "", options = {}) => request(method, `/v1/queues/${segment(name)}${rest}`, { query: { broker }, ...options });
  const kept = draft();
  let deleted = false;

  /** @param {Action} action @param {string} route */
  const toggle = (action, route) =>
    button(action.verb, () => act(action, name, () => call("POST", route).then(() => ({ count: 1, title: action.done }))));

  async function remove() {
    const counted = await countFirst(async () => {
      // A message moves from the journal to the queue, so none is missed in this order.
      const [parked, pending] = await Promise.all(["parked", "pending"].map((state) => inJournal({ queue: name, broker, state }, signal)));
      return { count: 1, parked, pending, queue: await call("GET", "", { signal }) };
    });
    if (!counted) return;
    await act(deleting(counted), name, async () => {
      const { count: gone } = await call("DELETE");
      deleted = true;
      forgetDrafts("name", name);
      return { count: 1, title: `Deleted, with ${plural(gone, "ready message")}`, detail: "Any leased, retrying and scheduled ones went too." };
    });
  }

  /** @param {object} body */
  async function save(body) {
    await call("PATCH", "", { body });
    begin(`Save ${name}`)(notice("good", "Saved"));
    if (!signal.aborted) results.focus();
    reset();
  }

  function reset() {
    kept.clear();
    reload();
  }

  const { element, reload } = region(signal, async (signal) => {
    if (deleted) return el("div", { class: "buttons" }, linkButton("See queues", href("queues", { broker })));
    /** @type {Queue} */
    const found = await call("GET", "", { signal }).catch((error) => {
      if (asProblem(error).code === "queue-not-found") forgetDrafts("name", name);
      throw error;
    });
    const target = { broker, queue: name };
    const [mayManage, mayPublish] = name === DUE ? [false, false] : await Promise.all([mayOn(["manage"], target), mayOn(["publish"], target)]);
    if (!mayManage) kept.clear();
    const { paused, paused_by: by, paused_at: at } = found;
    const pause = `Paused${by ? ` by ${by}` : ""}${at ? ` at ${moment(at)}` : ""}`;
    const buttons = [
      mayManage && !paused && toggle(PAUSING, "/pause"),
      mayPublish && linkButton("Send a test", href("send", { queue: name, broker })),
      mayManage && button("Delete", remove, "danger"),
    ];
    return [
      paused && notice("warn", pause, "Consumers get none of its messages.", mayManage && toggle(RESUMING, "/resume")),
      buttons.some(Boolean) && el("div", { class: "buttons" }, buttons),
      el("div", { class: "halves" }, messages(found, broker), settings(found)),
      pushCard(found),
      found.ordered && groupCard(found, { queue: name, broker, left: signal, act: mayManage && act }),
      editor(found, !mayManage, save),
      bindings(found),
    ];
  });
  const { act, countFirst } = actor(signal, reload);
  const about = broker && broker !== "default" ? `A queue on broker ${broker}.` : "A queue's state, policy and bindings.";
  return [heading(name, about, button("Refresh", reset)), results, element];
}
