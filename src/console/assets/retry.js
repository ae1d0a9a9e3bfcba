// Retrying the journal's messages. The gateway only queues a retry, so the result comes from a look afterwards.

/** @import {Action, Outcome} from "./actions.js" */
/** @import {Query} from "./api.js" */
/** @import {Message, Page} from "./types.js" */
import { changeMatches, forEachMessage } from "./actions.js";
import { request, segment } from "./api.js";
import { count, plural, sentence } from "./format.js";

/** For how long to wait for the broker's answers. */
const FOLLOW_FOR = 3000;
const LOOK_EVERY = 200;

/** @param {string} state @returns {Action} */
export function retrying(state) {
  const effect =
    state === "overdue"
      ? "The retained copy is sent. If the first is still in the queue, consumers get both, with the same id."
      : "The gateway sends now, with a new allowance of attempts. Unless the cause is mended, it will fail again.";
  return { verb: "Retry", done: "Retried", noun: "message", effect };
}

/** @param {Message} message */
const isUnderWay = ({ state, broker_problem: problem }) => state === "pending" && !problem;

/** Their statuses once the broker has answered, or the time is up. @param {Message[]} retried */
async function follow(retried) {
  const [statuses, deadline] = [[...retried], Date.now() + FOLLOW_FOR];
  while (statuses.some(isUnderWay) && Date.now() < deadline) {
    await new Promise((resolve) => setTimeout(resolve, LOOK_EVERY));
    for (const [index, it] of statuses.entries()) {
      if (!isUnderWay(it) || Date.now() >= deadline) continue;
      statuses[index] = await request("GET", `/v1/messages/${segment(it.id)}`, { patience: FOLLOW_FOR }).catch(() => it);
    }
  }
  return statuses;
}

/** @param {Message[]} statuses @returns {Partial<Outcome> | undefined} */
function heldUp(statuses) {
  const problem = statuses.find((it) => it.broker_problem)?.broker_problem;
  if (!problem) return undefined;
  const title = statuses.every((it) => it.broker_problem) ? "Not sent yet" : "Not all are sent yet";
  return { title, caveat: `${sentence(problem)} The gateway tries again by itself when that ends.` };
}

/** @param {Message[]} statuses @returns {Partial<Outcome> | undefined} */
function unconfirmed(statuses) {
  const [parked, pending] = ["parked", "pending"].map((state) => statuses.filter((it) => it.state === state));
  const retried = `Retried ${plural(statuses.length, "message")}`;
  if (parked.length) return { title: `${retried}, and ${count(parked.length)} failed again`, caveat: sentence(parked[0].last_error ?? "") };
  return pending.length ? { caveat: `The broker has not confirmed ${count(pending.length)} of them yet.` } : undefined;
}

/** @param {string[]} ids @returns {Promise<Outcome>} */
export async function retryEach(ids) {
  const { answers, ...outcome } = await forEachMessage(ids, (path) => request("POST", `${path}/retry`));
  const statuses = await follow(answers);
  return { ...outcome, ...(heldUp(statuses) ?? unconfirmed(statuses)) };
}

/** @param {Query} filters @param {string | undefined} broker @param {object} extent @returns {Promise<Outcome>} */
export async function retryMatches(filters, broker, extent) {
  const outcome = await changeMatches("retry", broker, { ...filters, ...extent });
  /** @type {Page<Message> | null} */
  const pending = await request("GET", "/v1/messages", { query: { ...filters, broker, state: "pending" } }).catch(() => null);
  return { ...outcome, detail: "Each is pending until the broker confirms it. One that fails is parked again.", ...heldUp(pending?.messages ?? []) };
}
