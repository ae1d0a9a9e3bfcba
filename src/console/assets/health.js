// Turns the status into a list of what is wrong and what to do about it.

/** @import {Alert, Broker, Status, Tone} from "./types.js" */
import { brokerNames } from "./access.js";
import { el, patch } from "./dom.js";
import { age, plural, sentence } from "./format.js";
import { isRunning, latestStatus, monitor, unheard } from "./monitor.js";
import { href, notice } from "./widgets.js";

/** @typedef {{tone: Tone, title: string, detail: string, link?: [string, string]}} Finding */

/** A message that has been pending for this long is stuck rather than on its way. */
const STUCK_AFTER = 30_000;
/** Other fields of the status show these sooner. */
const SHOWN_SOONER = ["parked", "overdue", "link-down", "link-blocked", "peer-down"];

/** What is wrong with a broker itself. @param {Broker} broker @returns {Finding | null} */
function outageOf({ name, alarm, problem }) {
  if (alarm) {
    const detail = "It is short of memory or disk. Publishes wait in the journal until the alarm ends.";
    return { tone: "bad", title: `Broker ${name} has an alarm`, detail };
  }
  if (!problem) return null;
  return { tone: "bad", title: `Broker ${name} is not ready`, detail: sentence(problem.replace(`broker ${JSON.stringify(name)}: `, "")) };
}

/** @param {Broker} broker @param {boolean} alone @returns {Generator<Finding>} */
function* ofBroker(broker, alone) {
  const { name, parked, overdue } = broker;
  const where = alone ? "" : ` for broker ${name}`;
  const list = (/** @type {string} */ state) => href("journal", { state, broker: alone ? "" : name });
  const outage = outageOf(broker);
  if (outage) yield { ...outage, link: ["See pending", list("pending")] };
  if (parked) {
    const detail = "Every attempt to send failed. Mend the cause, then retry.";
    yield { tone: "warn", title: plural(parked, "parked message") + where, detail, link: ["See parked", list("parked")] };
  }
  if (overdue) {
    const title = plural(overdue, "overdue message") + where;
    const detail = "No ack came in time. Check the consumers before you retry.";
    yield { tone: "warn", title, detail, link: ["See overdue", list("overdue")] };
  }
}

/** @type {Record<string, string>} */
const ESCAPES = { n: "\n", r: "\r", t: "\t" };

/** A name as it was before the gateway put it in quotes. @param {string} text */
const unescaped = (text) =>
  text.replace(/\\(?:u\{(\w+)\}|(.))/g, (_, hex, it) => (hex ? String.fromCodePoint(parseInt(hex, 16)) : (ESCAPES[it] ?? it)));

/** @param {Alert} alert @returns {Finding} */
function ofAlert({ alert, subject, detail }) {
  const [, queue, broker] = /^queue "(.*)" of broker "(.*)"$/.exec(subject)?.map(unescaped) ?? [];
  const where = `${queue ?? subject}${broker && brokerNames().length !== 1 ? ` on broker ${broker}` : ""}`;
  if (alert === "dead-letters") {
    const title = `Dead letters in ${where}`;
    return { tone: "warn", title, detail: sentence(detail), link: ["See dead letters", href("dead", { queue, broker })] };
  }
  if (alert === "old-messages") {
    const title = `Old messages in ${where}`;
    return { tone: "warn", title, detail: sentence(detail), link: ["See the queue", href("queue", { name: queue, broker })] };
  }
  if (alert === "group-blocked") {
    const title = `A group is blocked in ${where}`;
    return { tone: "warn", title, detail: sentence(detail), link: ["See blocked groups", href("groups", { queue, broker, state: "failing" })] };
  }
  if (alert === "queue-missing") {
    const title = `Queue ${where} is missing`;
    return { tone: "bad", title, detail: sentence(detail), link: ["See queues", href("queues", { q: queue, broker })] };
  }
  if (alert === "catalog-problem") {
    return { tone: "warn", title: `The catalog of ${subject} has a problem`, detail: sentence(detail) };
  }
  if (alert === "journal-full" || alert === "keys-full") {
    const title = `${alert === "keys-full" ? "Idempotency keys are" : "The journal is"} running out of room`;
    return { tone: "bad", title, detail: `${subject}: ${detail}.` };
  }
  return { tone: "warn", title: `Alert ${alert}: ${subject}`, detail: sentence(detail) };
}

/** @param {Status} status @returns {Generator<Finding>} */
function* ofReplica({ brokers, alerts, journal, draining, drained }) {
  for (const broker of brokers) yield* ofBroker(broker, brokers.length === 1);
  const oldest = journal.oldest_pending_at;
  if (oldest && Date.now() - Date.parse(oldest) > STUCK_AFTER) {
    const pending = brokers.reduce((sum, broker) => sum + broker.pending, 0);
    const detail = `The oldest was accepted ${age(oldest)} ago. They are safe in the journal.`;
    const to = href("journal", { state: "pending" });
    yield { tone: "warn", title: plural(pending, "pending message"), detail, link: ["See pending", to] };
  }
  if (drained) yield { tone: "warn", title: "Drained", detail: "It can be stopped." };
  else if (draining) yield { tone: "warn", title: "Draining", detail: "It takes no new publishes or pulls." };
  for (const alert of alerts) if (!SHOWN_SOONER.includes(alert.alert) && !isShared(alert)) yield ofAlert(alert);
}

/** Whether every replica raises it for the same thing. @param {Alert} alert */
const isShared = ({ alert }) => ["dead-letters", "old-messages", "group-blocked", "queue-missing", "replica-away"].includes(alert);

/** @param {Status} status @returns {Generator<Finding>} */
function* ofCluster({ peers, alerts }) {
  for (const { node, address, state, problem } of peers.filter((it) => !isRunning(it))) {
    const detail = problem ? sentence(problem) : "It does not answer.";
    yield { tone: "bad", title: `Replica ${node ?? address} is ${state}`, detail };
  }
  yield* alerts.filter(isShared).map(ofAlert);
}

/** Of every replica that has answered lately, the worst first. */
export function findings() {
  const latest = latestStatus();
  const own = [...monitor.reports.values()].flatMap(({ status }) =>
    [...ofReplica(status)].map((it) => (status.node ? { ...it, title: `${status.node}: ${it.title}` } : it)),
  );
  const all = latest ? [...own, ...ofCluster(latest)] : [];
  return all.sort((a, b) => Number(b.tone === "bad") - Number(a.tone === "bad"));
}

/** The brokers' outages, kept up to date for a view of messages that may be waiting for them. @param {AbortSignal} left */
export function outages(left) {
  const element = el("div", { class: "problems outcome" });
  function update() {
    const found = monitor.problem ? [] : (latestStatus()?.brokers ?? []).map(outageOf);
    patch(element, found.map((it) => it && notice(it.tone, it.title, it.detail)));
  }
  monitor.events.addEventListener("change", update, { signal: left });
  update();
  return element;
}

/** The health in a word or two. @returns {[Tone, string]} */
export function overallHealth() {
  if (monitor.problem) return monitor.problem.status === 403 ? ["plain", "Health unknown"] : ["bad", "No status"];
  const found = findings();
  if (found.length) return [found[0].tone, plural(found.length, "problem")];
  const { size } = monitor.reports;
  const { length } = unheard();
  return length ? ["plain", `Healthy: ${size} of ${size + length} seen`] : ["good", "Healthy"];
}
