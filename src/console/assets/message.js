// One message in the journal: its state, its timeline and its content.

/** @import {Message, Tone, View} from "./types.js" */
import { CANCELLING, WITHDRAWING, actor, changeEach, retrying } from "./actions.js";
import { request, segment } from "./api.js";
import { body, headers, properties } from "./content.js";
import { el } from "./dom.js";
import { field, form, input } from "./fields.js";
import { bytes, count, moment, sentence } from "./format.js";
import { button, card, empty, facts, go, heading, href, linkButton, notice, region } from "./widgets.js";

/** @type {Map<string, [Tone, string, string]>} */
const STATES = new Map([
  ["pending", ["plain", "Pending", "The gateway keeps it, and sends it by itself."]],
  ["parked", ["warn", "Parked", "Every attempt to send it failed. Mend the cause and retry it, or cancel it."]],
  ["scheduled", ["plain", "Scheduled", "The broker has it, and it is not due yet."]],
  ["confirmed", ["good", "Confirmed", "The broker took it."]],
  ["overdue", ["warn", "Overdue", "No ack came in time. It may be lost, or still in its queue."]],
  ["consumed", ["good", "Consumed", "A consumer acked it."]],
  ["dead", ["warn", "Dead", "It became a dead letter."]],
  ["cancelled", ["plain", "Cancelled", "It is not sent again."]],
  ["expired", ["plain", "Expired", "Its time to live ran out, and it is not sent again."]],
]);
const HELD = ["pending", "parked", "overdue"];

/** @param {Message} message */
function timeline(message) {
  const { state } = message;
  const [tone, name] = STATES.get(state) ?? ["plain", state];
  const open = HELD.includes(state) || state === "confirmed" || state === "scheduled";
  /** @type {[string | false | undefined, Tone, string, string?][]} */
  const events = [
    [message.accepted_at, "good", "Accepted into the journal"],
    [message.failed_at, "bad", state === "parked" ? "Failed, and parked" : "Last failure", message.last_error],
    [state === "pending" && message.next_attempt_at, "plain", "Next attempt"],
    [message.confirmed_at, "good", "Confirmed by the broker"],
    [state !== "cancelled" && message.deliver_at, "plain", "Due for delivery"],
    [open && message.overdue_at, state === "overdue" ? "warn" : "plain", state === "overdue" ? "Overdue" : "Overdue unless acked"],
    [(open || state === "expired") && message.expires_at, "plain", "End of its time to live"],
    [state !== "confirmed" && message.finished_at, tone, name],
  ];
  const dated = events.flatMap(([at, tone, title, detail]) => (at ? [{ at: Date.parse(at), tone, title, detail }] : []));
  const items = dated
    .sort((a, b) => a.at - b.at)
    .map(({ at, tone, title, detail }) =>
      el(
        "li",
        { class: at > Date.now() ? "future" : tone },
        el("strong", {}, title),
        el("p", { class: "muted" }, moment(at, true)),
        detail && el("p", {}, sentence(detail)),
      ),
    );
  return el("ol", { class: "timeline" }, items);
}

/** @type {View} */
export function message(params, signal) {
  const id = params.get("id");
  const lookup = form(
    "bar",
    (values) => go("message", { id: values.id.trim() }),
    field("Id", input("id", id, { required: true }), "wide"),
    el("button", {}, "Look up"),
  );
  const about = "Where a message is, and what has happened to it.";
  if (!id) {
    const kept = "The journal keeps a record of a message that had an idempotency key, was tracked, was delayed or was ever pending.";
    return [heading("Message", about), lookup, empty("Enter the id that the publisher was given", kept)];
  }

  const { element, reload } = region(signal, async (signal) => {
    /** @type {Message} */
    const found = await request("GET", `/v1/messages/${segment(id)}`, { signal });
    const { state, queue, broker } = found;
    const [tone, name, meaning] = STATES.get(state) ?? ["plain", state];
    const buttons = [
      HELD.includes(state) && [
        button("Retry", () => act(retrying(state), "this message", () => changeEach("retry", [id])), "primary"),
        button("Cancel", () => act(CANCELLING, "this message", () => changeEach("cancel", [id])), "danger"),
      ],
      state === "scheduled" && button("Cancel", () => act(WITHDRAWING, "this message", () => changeEach("cancel", [id])), "danger"),
      state === "dead" && linkButton("See the dead letter", href("dead", { queue, broker, by: "id", value: id })),
    ];
    const details = facts([
      ...properties(found),
      ["Broker", broker],
      ["Not yet consumed from", found.awaited_queues?.join(", ")],
      ["Size", bytes(found.size)],
      ["Attempts", count(found.attempts)],
      ["Resends", found.resends > 0 && count(found.resends)],
    ]);
    return [
      notice(tone, name, meaning, el("div", { class: "buttons" }, buttons)),
      el("div", { class: "halves" }, card("Timeline", timeline(found)), card("Properties", details)),
      found.body === undefined
        ? el("p", { class: "muted" }, "The journal no longer has its headers or its body.")
        : el("div", { class: "halves" }, card("Headers", headers(found)), card("Body", body(found))),
    ];
  });
  const { element: outcome, act } = actor(signal, reload);
  return [heading("Message", about, button("Refresh", reload)), lookup, outcome, element];
}
