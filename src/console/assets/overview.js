// The first view: what is wrong, the traffic, and the state of the brokers, the journal and the replicas.

/** @import {Plot} from "./plot.js" */
/** @import {Broker, Status, Tone, View} from "./types.js" */
import { may } from "./access.js";
import { el, patch } from "./dom.js";
import { age, bytes, clock, count, latency, plural, rounded, sentence } from "./format.js";
import { findings } from "./health.js";
import { confirmTime, level, queueLevel, rate } from "./metrics.js";
import { monitor, samplesOf, unheard } from "./monitor.js";
import { plot } from "./plot.js";
import { badge, card, facts, failure, heading, href, linkButton, notice, table, trouble } from "./widgets.js";

const MAX_FINDINGS = 12;
const RATE = { show: rounded, least: 1 };
const COUNT = { show: count, least: 10 };

/** @type {Plot[]} */
const PLOTS = [
  {
    title: "Publishes a second",
    scale: RATE,
    lines: { blue: ["confirmed", rate("confirmed")], amber: ["pending", rate("pending")], red: ["failed", rate("failed")] },
  },
  {
    title: "Confirm latency",
    scale: { show: latency, least: 0.01 },
    lines: { blue: ["median", confirmTime(0.5)], amber: ["99th percentile", confirmTime(0.99)] },
  },
  {
    title: "Backlog in the journal",
    scale: COUNT,
    lines: {
      blue: ["pending", level("backlog_messages")],
      amber: ["parked", level("parked_messages")],
      red: ["overdue", level("overdue_messages")],
    },
  },
  {
    title: "Deliveries a second",
    scale: RATE,
    lines: { blue: ["acked", rate("acks_total")], amber: ["retried", rate("retries_total")], red: ["dead", rate("dead_letters_total")] },
  },
  {
    title: "Backlog in the queues",
    scale: COUNT,
    lines: { blue: ["ready", queueLevel("queue_ready_messages")], red: ["dead", queueLevel("queue_dead_messages")] },
  },
];

/** Of a link or a replica. @param {string} state @returns {Tone} */
const toneOf = (state) => (state === "up" ? "good" : ["starting", "draining", "drained"].includes(state) ? "warn" : "bad");

function problems() {
  const found = findings();
  const others = unheard();
  const heard = others.length ? ` on ${[...monitor.reports.keys()].sort().join(", ")}` : "";
  const blind = "Parked messages and broken links there do not show here. The Journal view covers every replica.";
  return [
    !found.length && notice("good", `Nothing needs attention${heard}`, "Every link is up, and no alert is firing."),
    ...found.slice(0, MAX_FINDINGS).map((it) => notice(it.tone, it.title, it.detail, it.link && may("inspect") && linkButton(...it.link))),
    found.length > MAX_FINDINGS && el("p", { class: "muted" }, `And ${count(found.length - MAX_FINDINGS)} more.`),
    others.length > 0 &&
      notice("plain", `This page has not reached ${others.join(", ")}`, blind, may("inspect") && linkButton("See the journal", href("journal"))),
  ];
}

/** @param {Broker[]} all */
function brokers(all) {
  const links = (/** @type {Broker} */ { links }) =>
    Object.entries(links).map(([role, state]) => badge(toneOf(state), `${role} ${state}`));
  const stuck = (/** @type {"parked" | "overdue"} */ state) => (/** @type {Broker} */ it) =>
    trouble(it[state], href("journal", { state, broker: it.name }));
  const list = table(
    [
      { title: "Broker", kind: "name", cell: (it) => it.name },
      { title: "Links", kind: "badges", cell: (it) => [links(it), it.alarm && badge("bad", "alarm")] },
      { title: "Pending", kind: "number", cell: (it) => count(it.pending) },
      { title: "Tracked", kind: "number", cell: (it) => count(it.tracked) },
      { title: "Parked", kind: "number", cell: stuck("parked") },
      { title: "Overdue", kind: "number", cell: stuck("overdue") },
    ],
    all,
  );
  return card("Brokers", list);
}

/** @param {string} label @param {number} used @param {number} max @param {(value: number) => string} show */
function usage(label, used, max, show) {
  const bar = el("progress", { value: used, max, class: used >= max * 0.8 && "bad", "aria-label": label });
  return /** @type {[string, Node[]]} */ ([label, [el("span", {}, `${show(used)} of ${show(max)}`), bar]]);
}

/** @param {Status} status */
function journal({ journal: it }) {
  const list = facts([
    usage("Messages", it.bytes, it.max_bytes, bytes),
    usage("Retained copies", it.spare_bytes, it.max_spare_bytes, bytes),
    usage("Keys", it.keys, it.max_keys, count),
    ["Disk", `${bytes(it.free_bytes)} free; needs ${bytes(it.min_free_bytes)}`],
  ]);
  return card("Journal", list);
}

/** @param {Status} status */
function replicas({ node, version, draining, drained, peers }) {
  if (!node) return null;
  const state = drained ? "drained" : draining ? "draining" : "up";
  const list = table(
    [
      { title: "Replica", kind: "name", cell: (it) => it.node ?? "unknown" },
      { title: "State", cell: (it) => badge(toneOf(it.state), it.state) },
      { title: "Version", cell: (it) => it.version ?? "–" },
      { title: "Address", cell: (it) => it.address },
    ],
    [{ node, version, state, address: "(this one)" }, ...peers].sort((a, b) => (a.node ?? "").localeCompare(b.node ?? "")),
  );
  return card("Replicas", list);
}

/** A choice among the replicas that have answered. @param {string} shown */
function tabs(shown) {
  const tab = (/** @type {string} */ replica) =>
    el("a", { href: href("", { replica }), "aria-current": replica === shown && "true" }, replica);
  const nodes = [...monitor.reports.keys()].sort();
  return nodes.length > 1 && el("nav", { class: "tabs", "aria-label": "Replica to show" }, nodes.map(tab));
}

/** @param {string | null} wanted */
function content(wanted) {
  const { problem, metricsProblem, reports } = monitor;
  const report = reports.get(wanted ?? "") ?? [...reports.values()][0];
  if (!report) return [heading("Overview", "The gateway's health and traffic."), failure(problem)];
  const { status, at } = report;
  const samples = samplesOf(status);
  const about = [
    status.node && ["Showing replica ", el("strong", {}, status.node), " · "],
    `Version ${status.version} · up ${age(status.started_at).replace(" ", "\u00a0")} · ${plural(status.connections, "connection")} · `,
    `${plural(status.leases, "lease")} · as of ${clock(at)}`,
  ];
  const stale = problem && el("p", { class: "muted" }, `What follows is the last answer, from ${clock(at)}.`);
  const noPlots = !problem && metricsProblem && notice("warn", "No metrics", sentence(metricsProblem.message));
  return [
    heading("Overview", about, tabs(status.node ?? "")),
    el("section", { class: "problems", "aria-label": "Problems" }, problem ? [failure(problem), stale] : problems(), noPlots),
    el(
      "div",
      { class: problem ? "stack stale" : "stack" },
      el("div", { class: "plots" }, PLOTS.map((it) => plot(it, samples, !metricsProblem))),
      el("div", { class: "columns" }, el("div", { class: "stack" }, brokers(status.brokers), replicas(status)), journal(status)),
    ),
  ];
}

/** @type {View} */
export function overview(params, signal) {
  const element = el("div", { class: "stack" });
  const update = () => patch(element, content(params.get("replica")));
  monitor.events.addEventListener("change", update, { signal });
  update();
  return element;
}
