// What the token may do, so that views can leave out what the gateway would refuse. What is not known is offered.

/** @import {Access, Right, Target} from "./types.js" */
import { request } from "./api.js";

const PATIENCE = 8000;

export const access = {
  /** The latest answer about the token as a whole. @type {Access | null} */
  known: null,
  /** It fires "change" when that answer differs from the one before. */
  events: new EventTarget(),
};

/** A failure leaves the last answer in force. @param {AbortSignal} signal */
export async function refreshAccess(signal) {
  const known = await request("GET", "/v1/access", { signal, patience: PATIENCE }).catch(() => access.known);
  if (signal.aborted || JSON.stringify(known) === JSON.stringify(access.known)) return;
  access.known = known;
  access.events.dispatchEvent(new Event("change"));
}

/** Whether the token has one of these rights on anything. @param {Right[]} rights */
export const may = (...rights) => rights.some((it) => access.known?.rights.includes(it) ?? true);

export const brokerNames = () => access.known?.brokers ?? [];

/** Whether the token has one of these rights on a queue or an exchange. @param {Right[]} rights @param {Target} target */
export async function mayOn(rights, { broker, queue, exchange }) {
  if (access.known?.admin || !may(...rights)) return may(...rights);
  /** @type {Access | null} */
  const there = await request("GET", "/v1/access", { query: { broker, queue, exchange }, patience: PATIENCE }).catch(() => null);
  return rights.some((it) => there?.rights.includes(it) ?? true);
}

/**
 * The items on whose queue or exchange the token has one of these rights. It asks once about each destination.
 * @template {Target} T
 * @param {Right[]} rights @param {T[]} items
 */
export async function permitted(rights, items) {
  const nameOf = (/** @type {T} */ it) => JSON.stringify([it.broker, it.queue, it.exchange]);
  const destinations = [...new Map(items.map((it) => [nameOf(it), it]))];
  const allowed = await Promise.all(destinations.map(async ([name, it]) => (await mayOn(rights, it)) && name));
  return new Set(items.filter((it) => allowed.includes(nameOf(it))));
}
