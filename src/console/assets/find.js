// "Where is message X?" One search shows where it is now, what the journal knows, and where the gateway looked.

/** @import {Findings, FoundLetter, Lease, Message, Place, Tone, View} from "./types.js" */
/** @import {Column} from "./widgets.js" */
import { permitted } from "./access.js";
import { actor } from "./actions.js";
import { LONG, request } from "./api.js";
import { destination } from "./content.js";
import { el, fill } from "./dom.js";
import { anyBrokerField, field, input, searchForm } from "./fields.js";
import { clock, moment, plural, sentence } from "./format.js";
import { NOUN, REDRIVING, letterColumns, letterDetails, nameOf, removeLetters } from "./letters.js";
import { detailsColumn } from "./listing.js";
import { remembered } from "./memory.js";
import { region } from "./region.js";
import { results } from "./results.js";
import { guard } from "./search.js";
import { INCONCLUSIVE, stateOf } from "./states.js";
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

/** @param {{queue: string, broker: string}} place */
const queueName = ({ queue, broker }) => `${queue}${broker === "default" ? "" : ` on ${broker}`}`;

/** The answer in one notice. @param {Findings} findings */
function summary({ dead_letters: letters, leases, journal, complete }) {
  const known = journal.filter((it) => !INCONCLUSIVE.includes(it.state));
  const total = letters.length + leases.length + known.length;
  if (total > 1) {
    /** @type {[number, string][]} */
    const kinds = [[letters.length, NOUN], [leases.length, "open lease"], [journal.length, "journal record"]];
    return notice("plain", `Found ${kinds.flatMap(([number, noun]) => (number ? [plural(number, noun)] : [])).join(", ")}`);
  }
  if (letters.length) return notice("warn", `It is a dead letter of ${queueName(letters[0])}`, letters[0].death.reason);
  if (leases.length) return notice("plain", `A consumer is working on it, from ${queueName(leases[0])}`);
  if (known.length) {
    const { tone, name, meaning } = stateOf(known[0]);
    return notice(tone, name, meaning, linkButton("Open it", href("message", { id: known[0].id })));
  }
  const elsewhere = "It may be waiting in a queue, where no search can look, or it may have been consumed or discarded.";
  const title = journal.length ? "The broker took it, but the search did not find where it is now" : "Not found in the places that were searched";
  return notice("plain", title, complete ? elsewhere : `${elsewhere} It may also be in a place that the search missed.`);
}

/** @param {Lease[]} leases */
function leaseCard(leases) {
  /** @type {Column<Lease>[]} */
  const columns = [
    { title: "Id", kind: "ids mono", cell: (it) => it.id ?? it.message_id },
    { title: "Pulled from", kind: "text", cell: (it) => el("a", { href: href("queue", { name: it.queue, broker: it.broker }) }, queueName(it)) },
    { title: "Correlation id", kind: "text", cell: (it) => it.correlation_id },
    { title: "Lease ends", kind: "time", cell: (it) => [moment(it.expires_at), it.replica && ` on replica ${it.replica}`] },
  ];
  return card("Open leases", table(columns, leases));
}

/** @param {Findings} findings */
function journalCard({ journal, dead_letters: letters, leases }) {
  function meaning(/** @type {Message} */ record) {
    const isIn = (/** @type {{id?: string}[]} */ found) => INCONCLUSIVE.includes(record.state) && found.some((it) => it.id === record.id);
    if (isIn(letters)) return "It is now a dead letter, shown above.";
    return isIn(leases) ? "It is now leased, as shown above." : stateOf(record).meaning;
  }
  /** @type {Column<Message>[]} */
  const columns = [
    { title: "Message", kind: "id mono", cell: ({ id }) => el("a", { href: href("message", { id }) }, id) },
    { title: "Accepted", kind: "time", cell: (it) => moment(it.accepted_at) },
    { title: "Sent to", kind: "text", cell: destination },
    { title: "Last known", kind: "text", cell: (it) => [badge(stateOf(it).tone, stateOf(it).name), " ", meaning(it)] },
  ];
  return card("In the journal", table(columns, journal));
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
    const scope = [["Id", nameOf(letter)], ["Reason", letter.death.reason]];
    return act({ ...REDRIVING, scope }, `1 ${NOUN} of ${letter.queue}`, async () => {
      next = list.reload;
      const outcome = await removeLetters(REDRIVING, letter, { positions: [letter.position] });
      const others = found.dead_letters.filter((it) => it !== letter);
      // A repeat's position may have changed.
      if (outcome.count && !others.some((it) => it.id === letter.id)) {
        next = async () => show({ ...found, dead_letters: others, journal: found.journal.filter((it) => it.id !== letter.id) });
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
      const { dead_letters: letters, leases, journal, places, complete, truncated } = found;
      /** @type {Column<FoundLetter>[]} */
      const columns = [
        ...letterColumns(q, (/** @type {FoundLetter} */ it) => queueName({ ...it, queue: it.death.queue || it.queue })),
        { title: "", kind: "end", cell: (it) => allowed.has(it) && button("Redrive", () => redrive(it, found, show), "primary") },
      ];
      const ranOut = !timeout && places.some((it) => it.outcome === "partly-searched");
      const longer = ranOut && linkButton("Search for up to 5 minutes", href("find", { q, queue, broker, timeout: LONGEST }));
      fill(
        element,
        isOld && oldAnswer(at, list.reload),
        found === value && summary(found),
        !complete && notice("warn", "The search is incomplete", "The last table says what it missed.", longer),
        truncated && notice("warn", "More match than are shown", "Add a word, or name a queue."),
        letters.length > 0 && card("Dead letters", table([...columns, detailsColumn(letterDetails, columns.length + 1)], letters)),
        leases.length > 0 && leaseCard(leases),
        journal.length > 0 && journalCard(found),
        placeCard(places),
        el("p", { class: "muted" }, `As of ${clock(at)}${found === value ? "" : ", without what you have redriven since"}.`),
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
