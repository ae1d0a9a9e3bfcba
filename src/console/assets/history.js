// One message that a search has found: its stage in each of its queues, and what has happened to it.

/** @import {Child} from "./dom.js" */
/** @import {Findings, HistoryEntry, MessageHistory, QueueHistory, Tone} from "./types.js" */
import { may } from "./access.js";
import { el } from "./dom.js";
import { stateOf } from "./states.js";
import { badge, facts, href, linkButton, notice, timeline } from "./widgets.js";

export const TRACKING = 'Set "Track within" on its queue, and the gateway records the ack of each later message.';

/** @type {Map<string, [Tone, string]>} */
const EVENTS = new Map([
  ["accepted", ["good", "Accepted"]],
  ["send-failed", ["bad", "Could not be sent to the broker"]],
  ["next-send", ["plain", "Next send"]],
  ["confirmed", ["good", "Confirmed by the broker"]],
  ["due", ["plain", "Due for delivery"]],
  ["cancelled", ["plain", "Cancelled"]],
  ["expired", ["plain", "Expired"]],
  ["failed", ["bad", "Failed"]],
  ["next-attempt", ["plain", "Next delivery"]],
  ["leased", ["good", "Leased"]],
  ["lease-ends", ["plain", "End of the lease"]],
  ["overdue", ["warn", "Overdue"]],
  ["acked", ["good", "Acked"]],
  ["dead", ["warn", "Became a dead letter"]],
]);

/** The stages inside a queue, each with the words that go before the queue's name. @type {Map<string, [Tone, string]>} */
const STAGES = new Map([
  ["ready", ["plain", "It is ready for a consumer in"]],
  ["waiting", ["plain", "It waits in"]],
  ["leased", ["plain", "A consumer is working on it, from"]],
  ["retrying", ["warn", "It has failed, and waits for its next attempt in"]],
  ["acked", ["good", "A consumer has acked it, from"]],
  ["dead", ["warn", "It is a dead letter of"]],
  ["redriven", ["good", "You have redriven it to"]],
  ["unknown", ["plain", "Its stage is not known in"]],
]);

const POSSIBILITIES = new Map([
  ["ready", "ready in the queue"],
  ["acked", "acked already"],
  ["leased", "leased"],
  ["retrying", "waiting for a retry"],
  ["dead", "a dead letter"],
  ["amqp-consumer", "taken by an AMQP consumer"],
  ["removed", "purged, discarded or expired"],
]);

/** @param {{queue: string, broker: string}} place */
export const queueName = ({ queue, broker }) => `${queue}${broker === "default" ? "" : ` on ${broker}`}`;

/** @param {MessageHistory} message @param {QueueHistory} place */
function placeName({ broker, exchange, queues }, { queue }) {
  const unnamed = queues.length > 1 ? `any other queue that exchange ${exchange} may route to` : `the queues of exchange ${exchange}`;
  return queueName({ broker, queue: queue ?? unnamed });
}

/** @param {HistoryEntry[]} entries */
function events(entries) {
  const event = (/** @type {HistoryEntry} */ { event, at, attempt, reason }) => {
    const [tone, name] = EVENTS.get(event) ?? ["plain", event];
    return { at, tone, title: attempt ? `${name}, attempt ${attempt}` : name, detail: reason };
  };
  return entries.length > 0 && timeline(entries.map(event));
}

/** @param {MessageHistory} message @param {QueueHistory} place @returns {[Child, Child]} */
function possibilities({ broker }, { queue, possibilities, tracked }) {
  const all = `It may be ${possibilities.map((it) => POSSIBILITIES.get(it) ?? it).join("; or ")}.`;
  if (tracked) return [`${all} It is tracked, and the gateway has heard of no ack.`, null];
  return [`${all} ${TRACKING}`, queue && may("manage") && linkButton("Track this queue", href("queue", { name: queue, broker }))];
}

/** @param {MessageHistory} message @param {QueueHistory} place @param {Findings} found */
function stage(message, place, { journal, leases }) {
  const [{ id }, name, inQueue] = [message, placeName(message, place), STAGES.get(place.stage)];
  if (!inQueue) {
    const problem = journal.find((it) => it.id === id)?.broker_problem;
    const state = stateOf({ state: place.stage, broker_problem: problem });
    return notice(state.tone, `${state.name}, for ${name}`, state.meaning, linkButton("Open it", href("message", { id })));
  }
  const [tone, title] = [inQueue[0], `${inQueue[1]} ${name}`];
  if (place.stage === "unknown") return notice(tone, title, ...possibilities(message, place));
  if (place.group) {
    const group = linkButton("See its group", href("groups", { queue: place.queue, broker: message.broker, q: place.group }));
    return notice(tone, title, `An earlier message of group ${place.group} goes first.`, group);
  }
  const replica = place.stage === "leased" && id && leases.find((it) => it.id === id && it.queue === place.queue)?.replica;
  return notice(tone, title, replica && `The lease is on replica ${replica}.`);
}

/** Its stages in a few words. @param {MessageHistory} message */
export function stages(message) {
  const tone = (/** @type {string} */ state) => STAGES.get(state)?.[0] ?? stateOf({ state }).tone;
  return message.queues.map((it) => el("p", {}, badge(tone(it.stage), it.stage), " ", placeName(message, it)));
}

/** The ids that its publisher gave it. @param {MessageHistory} message @returns {[string, string | undefined][]} */
export const ownIds = (message) => [
  ["Message id", message.message_id === message.id ? undefined : message.message_id],
  ["Correlation id", message.correlation_id],
  ["Idempotency key", message.idempotency_key],
];

/** @param {MessageHistory} message @param {Findings} found */
export function history(message, found) {
  const { queues } = message;
  const inEach = queues.map((it) => it.history.length > 0 && el("div", {}, el("h3", {}, `In ${placeName(message, it)}`), events(it.history)));
  const story = queues.length === 1 ? [events([...message.history, ...queues[0].history])] : [events(message.history), ...inEach];
  return el(
    "div",
    { class: "stack" },
    el("div", { class: "problems" }, queues.map((it) => stage(message, it, found))),
    el("div", { class: "halves" }, el("div", { class: "stack" }, story), el("div", {}, facts([["Id", message.id], ...ownIds(message)]))),
  );
}
