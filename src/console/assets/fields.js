// Forms and their labelled controls.

/** @import {Attributes, Child} from "./dom.js" */
import { brokerNames } from "./access.js";
import { el } from "./dom.js";
import { draft } from "./memory.js";

/** @param {string} label @param {HTMLElement} control @param {string} [kind] */
export function field(label, control, kind = "") {
  control.id = `field-${control.getAttribute("name")}`;
  return el("div", { class: `field ${kind}` }, el("label", { for: control.id }, label), control);
}

/** @param {string} name @param {string | null} value @param {Attributes} [more] */
export function input(name, value, more = {}) {
  return el("input", { name, value: value ?? "", autocomplete: "off", spellcheck: "false", ...more });
}

/** @param {string} name @param {[string, string][]} choices Values and their labels. @param {string | null} chosen */
export function select(name, choices, chosen) {
  return el("select", { name }, choices.map(([value, text]) => el("option", { value, selected: value === chosen }, text)));
}

/** @param {string} text */
export function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

/** @param {string} text */
const isJsonObject = (text) => isJson(text) && text.trimStart().startsWith("{");

/** It is valid when it is blank, or holds a JSON object. @param {string} name @param {string} placeholder */
export function jsonObjectArea(name, placeholder) {
  const area = el("textarea", { name, rows: 2, spellcheck: "false", placeholder });
  area.addEventListener("input", () => {
    area.setCustomValidity(!area.value.trim() || isJsonObject(area.value) ? "" : "Enter a JSON object.");
  });
  return area;
}

/**
 * Nothing when there is no choice. If the brokers are unknown, the name must be typed.
 * @param {string | null | undefined} chosen @param {string} blank What no name stands for.
 */
function brokerChoice(chosen, blank) {
  const known = brokerNames();
  if (!known.length) return field("Broker", input("broker", chosen ?? "", { placeholder: blank }), "narrow");
  /** @type {[string, string][]} */
  const choices = [...new Set(chosen ? [...known, chosen] : known)].map((name) => [name, name]);
  if (choices.length === 1) return null;
  return field("Broker", select("broker", blank === "any" ? [["", blank], ...choices] : choices, chosen ?? "default"), "narrow");
}

/** For a view of one broker. @param {string | null | undefined} chosen */
export const brokerField = (chosen) => brokerChoice(chosen, "default");

/** For a view that covers every broker unless one is chosen. @param {string | undefined} chosen */
export const anyBrokerField = (chosen) => brokerChoice(chosen ?? "", "any");

/** @param {EventTarget | null} it @returns {it is HTMLInputElement | HTMLSelectElement | HTMLTextAreaElement} */
const isControl = (it) => it instanceof HTMLInputElement || it instanceof HTMLSelectElement || it instanceof HTMLTextAreaElement;

/** Without the spaces that come with a paste. A value that the operator has not touched may need its own. @param {HTMLInputElement} control */
export const typed = ({ value, defaultValue }) => (value === defaultValue ? value : value.trim());

/** A text area's value is as it was written. @param {HTMLFormElement} element @returns {Record<string, string>} */
export function valuesOf(element) {
  const controls = [...element.elements].filter(isControl).filter((it) => it.name && !it.disabled);
  return Object.fromEntries(controls.map((it) => [it.name, it instanceof HTMLInputElement ? typed(it) : it.value]));
}

/** Keeps what is typed, and puts it back after Back or Forward. @param {HTMLFormElement} element */
function keepDraft(element) {
  const kept = draft();
  for (const control of [...element.elements].filter(isControl).filter((it) => it.name && it.type !== "password")) {
    const { name, value: base } = control;
    const value = kept.get(name, base);
    control.addEventListener("input", () => kept.set(name, base, control.value));
    if (value === undefined) continue;
    // By then the view has added its listeners, which must see this value as a change.
    queueMicrotask(() => {
      control.value = value;
      control.dispatchEvent(new Event("input", { bubbles: true }));
    });
  }
}

/** @param {string} kind @param {(values: Record<string, string>) => void} submit @param {Child[]} content */
export function form(kind, submit, ...content) {
  const element = el("form", { class: kind }, ...content);
  keepDraft(element);
  // The gateway can answer between the two clicks of a double click.
  element.addEventListener("click", (event) => event.detail > 1 && event.target instanceof HTMLButtonElement && event.preventDefault());
  element.addEventListener("submit", (event) => {
    event.preventDefault();
    submit(valuesOf(element));
  });
  return element;
}

/**
 * A form whose values go into an address. Its draft ends there, so that Back shows the earlier search as it was.
 * @param {(values: Record<string, string>) => void} submit @param {Child[]} content
 */
export function searchForm(submit, ...content) {
  /** @param {Record<string, string>} values */
  function apply(values) {
    draft().clear();
    submit(values);
  }
  return form("bar", apply, ...content);
}
