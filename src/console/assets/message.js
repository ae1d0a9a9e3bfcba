// One message in the journal: its state, its timeline and its content.

/** @import {Message, Tone, View} from "./types.js" */
import { mayOn } from "./access.js";
import { CANCELLING, WITHDRAWING, actor, cancelEach } from "./actions.js";
import { asProblem, request, segment } from "./api.js";
import { body, headers, properties } from "./content.js";
import { el } from "./dom.js";
import { bytes, clock, count, sentence } from "./format.js";
import { outages } from "./health.js";
import { region } from "./region.js";
import { results } from "./results.js";
import { retryEach, retrying } from "./retry.js";
import { INCONCLUSIVE, stateOf } from "./states.js";
import { button, card, facts, heading, href, linkButton, notice, timeline } from "./widgets.js";

const WATCH_EVERY = 2000;
const HELD = ["pending", "parked", "overdue"];

/** @param {Message} message */
function eventsOf(message) {
  const { state } = message;
  const { tone, name } = stateOf(message);
  const open = HELD.includes(state) || state === "confirmed" || state === "scheduled";
  /** @type {[string | false | undefined, Tone, string, string?][]} */
  const events = [
    [message.accepted_at, "good", "Accepted into the journal"],
    [message.failed_at, "bad", state === "parked" ? "Failed, and parked" : "Last failure", message.last_error],
    [state === "pending" && !message.broker_problem && message.next_attempt_at, "plain", "Next attempt"],
    [message.confirmed_at, "good", "Confirmed by the broker"],
    [state !== "cancelled" && message.deliver_at, "plain", "Due for delivery"],
    [open && message.overdue_at, state === "overdue" ? "warn" : "plain", state === "overdue" ? "Overdue" : "Overdue unless acked"],
    [(open || state === "expired") && message.expires_at, "plain", "End of its time to live"],
    [state !== "confirmed" && message.finished_at, tone, name],
  ];
  const dated = events.flatMap(([at, tone, title, detail]) => (at ? [{ at, tone, title, detail: detail && sentence(detail) }] : []));
  return dated.sort((a, b) => Date.parse(a.at) - Date.parse(b.at));
}

/** Puts the search in this view's place in the history. @param {string} id */
function searchInstead(id) {
  location.replace(href("find", { q: id }));
  return null;
}

/** @type {View} */
export function message(params, signal) {
  const id = params.get("id") ?? "";
  if (!id) return searchInstead(id);
  /** @type {(signal: AbortSignal) => Promise<Message>} */
  const read = (signal) => request("GET", `/v1/messages/${segment(id)}`, { signal });
  const { element, reload, update } = region(signal, load);
  const { act } = actor(signal, reload);

  /** Shows the record again when it changes, or cannot be read. @param {Message} shown @param {AbortSignal} signal */
  async function watch(shown, signal) {
    const now = await read(signal).catch(() => null);
    if (signal.aborted) return;
    if (JSON.stringify(now) === JSON.stringify(shown)) setTimeout(watch, WATCH_EVERY, shown, signal);
    else update();
  }

  /** @param {Message} found */
  async function buttons(found) {
    const { state } = found;
    const what = `message ${id}`;
    return [
      HELD.includes(state) &&
        (await mayOn(["manage"], found)) && [
          button("Retry", () => act(retrying(state), what, () => retryEach([id])), "primary"),
          button("Cancel", () => act(CANCELLING, what, () => cancelEach([id])), "danger"),
        ],
      state === "scheduled" &&
        (await mayOn(["manage", "publish"], found)) &&
        button("Cancel", () => act(WITHDRAWING, what, () => cancelEach([id])), "danger"),
      state === "retrying" && linkButton("See its history", href("find", { q: id })),
      INCONCLUSIVE.includes(state) && linkButton("Find where it is now", href("find", { q: id })),
    ];
  }

  /** @param {AbortSignal} signal */
  async function load(signal) {
    // A message with no record, or an id of the publisher's own, may still be a dead letter or be leased.
    const found = await read(signal).catch((error) => {
      if (!["message-not-found", "invalid-request"].includes(asProblem(error).code)) throw error;
    });
    if (!found) return signal.aborted ? null : searchInstead(id);
    const isWatched = found.state === "pending" || Boolean(found.broker_problem);
    if (isWatched) setTimeout(watch, WATCH_EVERY, found, signal);
    const { tone, name, meaning } = stateOf(found);
    const details = facts([
      ...properties(found),
      ["Broker", found.broker],
      ["Not yet consumed from", found.awaited_queues?.join(", ")],
      ["Size", bytes(found.size)],
      ["Attempts", count(found.attempts)],
      ["Resends", found.resends > 0 && count(found.resends)],
    ]);
    return [
      notice(tone, name, meaning, el("div", { class: "buttons" }, await buttons(found))),
      el("div", { class: "halves" }, card("Timeline", timeline(eventsOf(found))), card("Properties", details)),
      found.body === undefined
        ? el("p", { class: "muted" }, "The journal no longer has its headers or its body.")
        : el("div", { class: "halves" }, card("Headers", headers(found)), card("Body", body(found))),
      el("p", { class: "muted" }, isWatched ? "This updates by itself." : `As of ${clock(Date.now())}.`),
    ];
  }

  const about = ["The journal's record of ", el("code", {}, id), "."];
  return [heading("Message", about, button("Refresh", reload)), outages(signal), results, element];
}
