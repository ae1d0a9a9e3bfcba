// What each state of a journal's record says, and does not say, about where its message is.

/** @import {Message, Tone} from "./types.js" */
import { sentence } from "./format.js";

/** @type {Map<string, [Tone, string, string]>} */
const STATES = new Map([
  ["pending", ["plain", "Pending", "The gateway keeps it, and sends it by itself."]],
  ["parked", ["warn", "Parked", "Every attempt to send it failed. Mend the cause and retry it, or cancel it."]],
  ["scheduled", ["plain", "Scheduled", "The broker has it, and it is not due yet."]],
  ["confirmed", ["plain", "Taken by the broker", "The journal knows no more. It may be in its queue, leased, consumed or a dead letter."]],
  ["retrying", ["warn", "Retrying", "Its last delivery failed, and it waits for the next."]],
  ["overdue", ["warn", "Overdue", "No ack came in time. It may be lost, or still in its queue."]],
  ["consumed", ["good", "Consumed", "A consumer acked it."]],
  ["dead", ["warn", "Became a dead letter", "It may have been redriven or discarded since."]],
  ["cancelled", ["plain", "Cancelled", "It is not sent again."]],
  ["expired", ["plain", "Expired", "Its time to live ran out, and it is not sent again."]],
]);

/** The states that do not say where the message is now. */
export const INCONCLUSIVE = ["confirmed", "overdue", "dead"];

/** @param {Pick<Message, "state" | "broker_problem">} message @returns {{tone: Tone, name: string, meaning: string}} */
export function stateOf({ state, broker_problem: problem }) {
  const [tone, name, meaning] = STATES.get(state) ?? ["plain", state, ""];
  if (!problem) return { tone, name, meaning };
  return { tone: "bad", name, meaning: `${sentence(problem)} ${state === "pending" ? meaning : "A retry has no effect until that ends."}` };
}
