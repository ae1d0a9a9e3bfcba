// How a dead letter is shown, and the two things that can be done with it.

/** @import {Action} from "./actions.js" */
/** @import {DeadLetter} from "./types.js" */
/** @import {Column} from "./widgets.js" */
import { LONG, request, segment } from "./api.js";
import { body, headers, properties } from "./content.js";
import { el } from "./dom.js";
import { cut, excerpt, moment } from "./format.js";
import { badge, facts } from "./widgets.js";

export const NOUN = "dead letter";

/** @typedef {Action & {route: string}} Removal */

/** @type {Removal} */
export const REDRIVING = {
  route: "redrive",
  verb: "Redrive",
  done: "Redrove",
  noun: NOUN,
  effect: "Each goes to the back of the queue that it died in, with no attempts spent, and consumers get it again.",
};

/** @type {Removal} */
export const DISCARDING = {
  route: "discard",
  verb: "Discard",
  done: "Discarded",
  noun: NOUN,
  effect: "Each is deleted from the broker. This cannot be undone.",
  destructive: true,
  mayComeBack: true,
};

/** The letters of a large snapshot are read twice. @param {Removal} action @param {{queue: string, broker?: string}} source @param {object} selection */
export function removeLetters({ route }, { queue, broker }, selection) {
  return request("POST", `/v1/queues/${segment(queue)}/dead/${route}`, { query: { broker }, body: selection, patience: 2 * LONG });
}

/** A letter that did not pass through the gateway has only its publisher's ids, or none. @param {DeadLetter} letter */
export const nameOf = (letter) => letter.id ?? letter.message_id ?? "no id";

/** @param {DeadLetter} letter */
function ids(letter) {
  const own = [letter.message_id, letter.correlation_id].find((it) => it && it !== nameOf(letter));
  return [cut(nameOf(letter), 60), own && el("p", { class: "muted" }, cut(own, 60))];
}

/** @param {DeadLetter} letter */
function why({ death: { reason, cause } }) {
  return [reason !== cause && `${cut(reason, 140)} `, badge("plain", cause)];
}

/**
 * @template {DeadLetter} T
 * @param {string} words What was searched for. The part of a body that has one of them is shown.
 * @param {((letter: T) => string | undefined) | false} origin Names the queue that a letter died in, if that needs a column.
 */
export function letterColumns(words, origin) {
  /** @type {Column<T>[]} */
  const columns = [
    { title: "Id", kind: "ids mono", cell: ids },
    { title: "Died", kind: "time", cell: ({ death }) => (death.at ? moment(death.at) : el("span", { class: "muted" }, "unknown")) },
    { title: "Reason", kind: "text", cell: why },
    { title: "Body", kind: "text mono", cell: (it) => (it.body_encoding === "base64" ? "(not text)" : excerpt(it.body ?? "", words, 70)) },
  ];
  return origin ? columns.toSpliced(2, 0, { title: "Died in", kind: "queue", cell: origin }) : columns;
}

/** @param {DeadLetter} letter */
export function letterDetails(letter) {
  const { id, death, published_at: published } = letter;
  const about = facts([
    ["Id", id],
    ["Reason", death.reason],
    ["Attempts", String(death.attempts)],
    ["Published", published && moment(published)],
    ...properties(letter),
  ]);
  return el(
    "div",
    { class: "halves" },
    el("div", {}, el("h3", {}, "Message"), about, el("h3", {}, "Headers"), headers(letter)),
    el("div", {}, el("h3", {}, "Body"), body(letter)),
  );
}
