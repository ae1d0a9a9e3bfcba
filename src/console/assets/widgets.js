// The parts that views are made of.

/** @import {Child} from "./dom.js" */
/** @import {Tone} from "./types.js" */
/** @import {Query} from "./api.js" */
import { asProblem, queryString } from "./api.js";
import { el } from "./dom.js";
import { clock, count, moment, sentence } from "./format.js";

/** The address of a view. @param {string} view @param {Query} [query] */
export const href = (view, query = {}) => `#/${view}${queryString(query)}`;

/** Opens a view afresh, even the one that is open. @param {string} view @param {Query} query */
export function go(view, query) {
  if (location.hash !== href(view, query)) location.hash = href(view, query);
  else {
    history.replaceState(null, "");
    dispatchEvent(new Event("hashchange"));
  }
}

/** @param {string} title @param {Child} about @param {Child[]} tools */
export function heading(title, about, ...tools) {
  const words = el("div", {}, el("h1", { tabindex: -1 }, title), el("p", { class: "muted" }, about));
  return el("div", { class: "heading" }, words, ...tools);
}

/** @param {string} title @param {Child[]} content */
export function card(title, ...content) {
  return el("section", { class: "card", "aria-label": title }, el("h2", {}, title), ...content);
}

/** @param {Tone} tone @param {string} text */
export const badge = (tone, text) => el("span", { class: `badge ${tone}` }, text);

/** @param {string} text @param {() => void} click @param {string} [kind] */
export const button = (text, click, kind) => el("button", { type: "button", class: kind, click }, text);

/** @param {string} text @param {string} address */
export const linkButton = (text, address) => el("a", { class: "button", href: address }, text);

/** A count that stands out, and leads to what it counts, unless it is 0. @param {number} value @param {string} to */
export function trouble(value, to) {
  return value ? el("a", { class: "badge warn", href: to }, count(value)) : el("span", { class: "muted" }, "0");
}

/** @param {Tone} tone @param {string} title @param {Child} [detail] @param {Child} [action] */
export function notice(tone, title, detail, action) {
  const words = el("div", {}, el("strong", {}, title), detail && el("p", {}, detail));
  return el("div", { class: `notice ${tone}` }, words, action);
}

/** For an answer that was kept for Back and Forward. @param {number} at @param {() => void} reload */
export function oldAnswer(at, reload) {
  return notice("warn", `This is the earlier answer, from ${clock(at)}`, "It may no longer be true.", button("Search again", reload));
}

/** @param {string} title @param {Child} detail */
export function empty(title, detail) {
  return el("div", { class: "empty" }, el("strong", {}, title), el("p", { class: "muted" }, detail));
}

const FAILURES = new Map([
  ["forbidden", "Not allowed"],
  ["broker-unavailable", "The broker is unavailable"],
  ["peer-unavailable", "A replica does not answer"],
  ["queue-not-found", "No such queue"],
  ["exchange-not-found", "No such exchange"],
  ["schedule-not-found", "No such schedule"],
  ["message-not-found", "No record of this message"],
  ["topology-conflict", "That conflicts with what exists"],
  ["invalid-request", "The gateway did not accept that"],
]);

/** @param {unknown} error @param {Child} [action] */
export function failure(error, action) {
  const { status, code, message } = asProblem(error);
  const title = status === 0 ? "The gateway does not answer" : (FAILURES.get(code) ?? "The request failed");
  return notice("bad", title, [sentence(message), code && [" ", el("code", {}, code)]].flat(), action);
}

/** Terms and their values, without those that have none. @param {[string, Child][]} pairs */
export function facts(pairs) {
  const given = pairs.filter(([, value]) => value);
  return el("dl", { class: "facts" }, given.map(([term, value]) => [el("dt", {}, term), el("dd", {}, value)]));
}

/** One with no time has happened, at a time that is not known. @param {{at?: string, tone: Tone, title: string, detail?: string}[]} events */
export function timeline(events) {
  const items = events.map(({ at, tone, title, detail }) =>
    el(
      "li",
      { class: at && Date.parse(at) > Date.now() ? "future" : tone },
      el("strong", {}, title),
      el("p", { class: "muted" }, at ? moment(at, true) : "time unknown"),
      detail && el("p", {}, detail),
    ),
  );
  return el("ol", { class: "timeline" }, items);
}

/**
 * @template T
 * @typedef {{title: string, cell: (item: T) => Child, kind?: string, head?: Node}} Column
 */

/**
 * On a narrow screen each row is a block, whose cells take their titles from `data-title`.
 * @template T
 * @param {Column<T>[]} columns @param {T[]} items
 */
export function table(columns, items) {
  const heads = columns.map(({ title, kind, head }) => el("th", { scope: "col", class: kind }, head ?? title));
  const rows = items.map((item) =>
    el("tr", {}, columns.map((it) => el("td", { class: it.kind, "data-title": it.title }, el("div", {}, it.cell(item))))),
  );
  return el("table", {}, el("thead", {}, el("tr", {}, heads)), el("tbody", {}, rows));
}
