// The search forms of the lists. A search lives in the address, so it can be passed on.

/** @import {Child} from "./dom.js" */
import { el, fill } from "./dom.js";
import { field, input, searchForm, select, valuesOf } from "./fields.js";
import { go, notice } from "./widgets.js";

/** @typedef {[string, string][]} Choices The API's filters, and their labels. */

/** @type {Choices} */
export const PROPERTIES = [
  ["correlation_id", "Correlation id"],
  ["message_id", "Message id"],
  ["idempotency_key", "Idempotency key"],
  ["header", "Header (name=value)"],
];

/** @param {URLSearchParams} params @param {Choices} choices */
const chosen = (params, choices) => choices.find(([name]) => name === params.get("by")) ?? choices[0];

/** The search in an address, as the API's filters. @param {URLSearchParams} params @param {Choices} choices */
export function filtersOf(params, choices) {
  const [by] = chosen(params, choices);
  const value = params.get("value");
  if (!value) return {};
  const [header, ...rest] = value.split("=");
  /** @type {Record<string, string>} */
  const filters = by === "header" ? { header, header_value: rest.join("=") } : { [by]: value };
  return filters;
}

/**
 * The search in an address, in words for a dialog.
 * @param {URLSearchParams} params @param {Choices} choices
 * @param {Record<string, string | undefined>} own The view's own filters, by their labels.
 * @returns {[string, string][]}
 */
export function scopeOf(params, choices, own) {
  const [, label] = chosen(params, choices);
  /** @type {[string, string][]} */
  const given = Object.entries({ ...own, [label]: params.get("value") }).flatMap(([term, value]) => (value ? [[term, value]] : []));
  return given.length ? given : [["Filter", "none"]];
}

/**
 * Ties a form to the results of the search in the address. While the form says something else, the results cannot be
 * acted on, and `refresh` runs the form's search instead of the old one.
 * @param {HTMLFormElement} bar @param {{element: HTMLElement, reload: () => void}} results
 * @param {() => string} [entered] The search that the form has now.
 */
export function guard(bar, results, entered = () => JSON.stringify(valuesOf(bar))) {
  const searched = entered();
  const warning = el("div", { class: "problems outcome", role: "status" });
  const guarded = el("fieldset", { class: "results" }, results.element);
  const hint = `Press ${bar.querySelector("button")?.textContent} to apply your change.`;
  bar.addEventListener("input", () => {
    guarded.disabled = entered() !== searched;
    fill(warning, guarded.disabled && notice("warn", "This list is for the search before", hint));
  });
  const refresh = () => (entered() === searched ? results.reload() : bar.requestSubmit());
  return { bar: [bar, warning], guarded, refresh };
}

/**
 * A guarded form that searches by one of `choices`.
 * @param {string} view @param {URLSearchParams} params @param {Choices} choices
 * @param {Child[]} fields The view's own, which come first.
 * @param {{element: HTMLElement, reload: () => void}} results
 */
export function search(view, params, choices, fields, results) {
  const by = select("by", choices, params.get("by"));
  const value = input("value", params.get("value"), { type: "search" });
  const check = () =>
    value.setCustomValidity(by.value !== "header" || /^$|^[^=]+=./.test(value.value.trim()) ? "" : "Enter the header as name=value.");
  for (const control of [by, value]) control.addEventListener("input", check);
  const bar = searchForm(
    (values) => go(view, { ...values, by: values.value && values.by }),
    ...fields,
    field("Search by", by, "narrow"),
    field("Exact value", value, "wide"),
    el("button", {}, "Search"),
  );
  return guard(bar, results, () => JSON.stringify(Object.entries(valuesOf(bar)).filter(([name]) => name !== "by" || value.value)));
}
