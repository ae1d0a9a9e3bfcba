// "Where is message X?" One search shows where it is now, what has happened to it, and where the gateway looked.

/** @import {Findings, FoundLetter, MessageHistory, Place, Tone, View} from "./types.js" */
/** @import {Column} from "./widgets.js" */
import { permitted } from "./access.js";
import { actor } from "./actions.js";
import { LONG, request } from "./api.js";
import { el, fill } from "./dom.js";
import { anyBrokerField, field, input, searchForm } from "./fields.js";
import { clock, count, sentence } from "./format.js";
import { TRACKING, history, ownIds, queueName, stages } from "./history.js";
import { NOUN, REDRIVING, letterColumns, letterDetails, nameOf, removeLetters } from "./letters.js";
import { detailsColumn } from "./listing.js";
import { remembered } from "./memory.js";
import { region } from "./region.js";
import { results } from "./results.js";
import { guard } from "./search.js";
import { badge, button, card, empty, go, heading, href, linkButton, notice, oldAnswer, table } from "./widgets.js";

const LONGEST = "5m";
/** The gateway's own limit is 30 s, unless it is given another. */
const PATIENCE = 60_000;

const PLACES = new Map([
  ["journal", "The journal"],
  ["scheduled", "Scheduled messages"],
  ["leases", "Open leases"],
  ["dead-letters", "Dead letters"],
  ["queues", "Ready messages"],
]);

/** @type {Map<string, [Tone, string]>} */
const OUTCOMES = new Map([
  ["searched", ["good", "searched"]],
  ["partly-searched", ["warn", "partly searched"]],
  ["not-searched", ["bad", "not searched"]],
  ["unsearchable", ["plain", "cannot be searched"]],
]);

/** Whether the search's text is one of its ids. @param {{matched_by: string}} match */
const isNamed = (match) => match.matched_by === "id";

/** What goes above the matches by id. With just one, its own card says it all. @param {Findings} findings */
function summary({ messages, places, complete }) {
  const { length } = messages.filter(isNamed);
  if (length) return length > 1 && notice("plain", `${count(length)} messages have that id`, "The newest is first.");
  const unseen = "Most messages leave no record. It may be ready in a queue, acked already, with an AMQP consumer, or never accepted.";
  const isWhole = complete && !places.some((it) => it.place === "dead-letters" && it.outcome === "unsearchable");
  const missed = isWhole ? "" : " It may also be in a place that the search missed; see the last table.";
  return notice("plain", "No message was found with that id", `${unseen}${missed} ${TRACKING}`);
}

/** The matches by text that are no dead letters. @param {Findings} found */
function otherMessages(found) {
  const others = found.messages.filter((it) => !isNamed(it) && it.queues.some(({ stage }) => stage !== "dead"));
  /** @type {Column<MessageHistory>[]} */
  const columns = [
    { title: "Id", kind: "ids mono", cell: (it) => it.id },
    { title: "Its own ids", kind: "text", cell: (it) => ownIds(it).map(([, id]) => id && el("p", {}, id)) },
    { title: "Stage", kind: "text", cell: stages },
  ];
  const details = detailsColumn((/** @type {MessageHistory} */ it) => history(it, found), columns.length + 1);
  return others.length > 0 && card("Messages whose ids only contain the text", table([...columns, details], others));
}

/** @param {Place[]} places */
function placeCard(places) {
  /** @type {Column<Place>[]} */
  const columns = [
    { title: "Place", kind: "name", cell: (it) => [PLACES.get(it.place) ?? it.place, it.subject && el("p", { class: "muted" }, it.subject)] },
    { title: "Outcome", cell: (it) => badge(...(OUTCOMES.get(it.outcome) ?? ["plain", it.outcome])) },
    { title: "Note", kind: "text muted", cell: (it) => it.detail && sentence(it.detail) },
  ];
  const element = card("Where it looked", table(columns, places));
  element.classList.add("places");
  return element;
}

/** The letters that the token may take from their list, and put in their queue. @param {FoundLetter[]} letters */
async function redrivable(letters) {
  const targets = letters.flatMap((letter) => [letter.queue, letter.death.queue].map((queue) => ({ letter, broker: letter.broker, queue })));
  const allowed = await permitted(["manage"], targets);
  return new Set(letters.filter((letter) => targets.every((it) => it.letter !== letter || allowed.has(it))));
}

/** @param {MessageHistory[]} messages @param {FoundLetter} letter */
function withRedriven(messages, letter) {
  const redriven = (/** @type {MessageHistory} */ message) => ({
    ...message,
    queues: message.queues.map((it) => (it.stage === "dead" ? { ...it, stage: "redriven" } : it)),
  });
  return messages.map((it) => (it.id === letter.id ? redriven(it) : it));
}

/** @param {Record<string, string>} query @param {AbortSignal} left */
function findings({ q, queue, broker, timeout }, left) {
  /** @type {(signal: AbortSignal) => Promise<{value: Findings, at: number, isOld: boolean}>} */
  const read = remembered((signal) =>
    request("GET", "/v1/find", { query: { q, queue, broker, timeout }, signal, patience: timeout ? LONG : PATIENCE }),
  );
  const waiting = `Searching. With many dead letters this can take ${timeout ? "minutes" : "30 s"}…`;
  const list = region(left, load, { waiting, costly: true });
  /** What to show after an action. Another search would read every dead-letter queue again, so it is the last resort. */
  let next = list.reload;
  const { act } = actor(left, () => next());

  /** @param {FoundLetter} letter @param {Findings} found @param {(rest: Findings) => void} show */
  function redrive(letter, found, show) {
    /** @type {[string, string][]} */
    const scope = [["Id", nameOf(letter)], ["Correlation id", letter.correlation_id ?? ""], ["Reason", letter.death.reason]];
    return act({ ...REDRIVING, scope }, `1 ${NOUN} of ${letter.queue}`, async () => {
      next = list.reload;
      const outcome = await removeLetters(REDRIVING, letter, { positions: [letter.position] });
      const others = found.dead_letters.filter((it) => it !== letter);
      // A repeat's position may have changed.
      if (outcome.count && letter.id && !others.some((it) => it.id === letter.id)) {
        next = async () => show({ ...found, dead_letters: others, messages: withRedriven(found.messages, letter) });
      }
      return outcome;
    });
  }

  /** @param {AbortSignal} signal */
  async function load(signal) {
    const { value, at, isOld } = await read(signal);
    const allowed = await redrivable(value.dead_letters);
    const element = el("div", { class: "stack" });

    /** @param {Findings} found */
    function show(found) {
      const { dead_letters: letters, messages, places, complete, truncated } = found;
      const [named, others] = [letters.filter(isNamed), letters.filter((it) => !isNamed(it))];
      const columns = letterColumns(q, (/** @type {FoundLetter} */ it) => queueName({ ...it, queue: it.death.queue || it.queue }));
      const redriving = (/** @type {FoundLetter} */ it) => allowed.has(it) && button("Redrive", () => redrive(it, found, show), "primary");
      /** @type {Column<FoundLetter>[]} */
      const ofNamed = [...columns, { title: "", kind: "end", cell: redriving }, detailsColumn(letterDetails, columns.length + 2)];
      // One that may be another message is redriven only from its details.
      const checked = (/** @type {FoundLetter} */ it) => el("div", { class: "stack" }, letterDetails(it), el("div", { class: "buttons" }, redriving(it)));
      const ofOthers = [...columns, detailsColumn(checked, columns.length + 1)];
      const ranOut = !timeout && places.some((it) => it.outcome === "partly-searched");
      const longer = ranOut && linkButton("Search for up to 5 minutes", href("find", { q, queue, broker, timeout: LONGEST }));
      fill(
        element,
        isOld && oldAnswer(at, list.reload),
        !complete && notice("warn", "The search is incomplete", "The last table says what it missed.", longer),
        summary(found),
        truncated && notice("warn", "More match than are shown", "Add a word, or name a queue."),
        messages.filter(isNamed).map((it) => card(`Message ${it.id ?? "with no gateway id"}`, history(it, found))),
        named.length > 0 && card("Dead letters with that id", table(ofNamed, named)),
        !messages.every(isNamed) && notice("warn", "These only contain the text", "They may be other messages than the one that you are looking for."),
        otherMessages(found),
        others.length > 0 && card("Dead letters that only contain the text", table(ofOthers, others)),
        placeCard(places),
        el("p", { class: "muted" }, `As of ${clock(at)}${found === value ? "" : ", apart from what you have redriven since"}.`),
      );
    }
    show(value);
    return element;
  }
  return list;
}

/** @type {View} */
export function find(params, signal) {
  const { q, queue, broker } = Object.fromEntries(params);
  const bar = searchForm(
    (values) => go("find", values),
    field("Id or words", input("q", q, { type: "search", required: true }), "wide"),
    field("Queue", input("queue", queue, { placeholder: "any" })),
    anyBrokerField(broker),
    el("button", { class: "primary" }, "Find"),
  );
  const about = "In the dead letters, the open leases, the retries, the scheduled messages and the journal.";
  if (!q) {
    const hint = "A part of an id finds it too. A dead letter is also found by words from its body and its reason.";
    return [heading("Find a message", about), bar, results, empty("Enter a gateway id, a message id, a correlation id or an idempotency key", hint)];
  }
  const { bar: form, guarded, refresh } = guard(bar, findings(Object.fromEntries(params), signal));
  return [heading("Find a message", about, button("Refresh", refresh)), form, results, guarded];
}
