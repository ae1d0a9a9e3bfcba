// The controls for a queue's policy and tags. Each set of them can say what the operator has changed.

/** @import {Queue} from "./types.js" */
import { Problem } from "./api.js";
import { el } from "./dom.js";
import { field, input, typed } from "./fields.js";
import { draft } from "./memory.js";
import { POLICY_FIELDS } from "./policy-fields.js";
import { button } from "./widgets.js";

const CONFIGURED = "Set by the config file";

/** The step of each kind of number. @type {Record<string, string>} */
const STEPS = { count: "1", number: "any" };

/** A control that has been emptied resets its key. @param {Queue} [queue] @param {boolean} [locked] Nothing can be edited. */
export function policyFields(queue, locked) {
  const controls = POLICY_FIELDS.map(({ name: key, label, hint, help, kind }) => {
    const step = STEPS[kind];
    const before = String(key.split(".").reduce((/** @type {any} */ it, name) => it?.[name], queue?.policy) ?? "");
    const isConfigured = queue?.configured_keys.includes(key);
    const readonly = locked || isConfigured;
    const control = input(key, before, { type: step && "number", step, min: step && 0, readonly, placeholder: hint, title: help });
    const element = field(label, control, "wide");
    if (isConfigured) element.append(el("small", { class: "muted" }, CONFIGURED));
    return { key, step, before, control, element };
  });
  function changes() {
    /** @type {Record<string, any>} */
    const body = {};
    for (const { key, step, before, control } of controls) {
      const text = control.value.trim();
      if (text === before.trim()) continue;
      const value = text === "" ? null : step ? Number(text) : text;
      const [outer, inner] = key.split(".");
      body[outer] = inner ? { ...body[outer], [inner]: value } : value;
    }
    return body;
  }
  return { element: el("div", { class: "grid" }, controls.map((it) => it.element)), changes };
}

/** @param {Queue} [queue] @param {boolean} [locked] Nothing can be edited. */
export function tagFields(queue, locked) {
  const before = new Map(Object.entries(queue?.tags ?? {}));
  /** @type {Set<HTMLInputElement[]>} */
  const rows = new Set();
  const adder = button("Add a tag", () => add("", "").focus());
  adder.hidden = Boolean(locked);
  const kept = draft();
  // The rows come and go, so the form cannot keep them by name.
  const base = JSON.stringify([...before]);
  const keep = () => kept.set("tags", base, JSON.stringify(entered()));
  const element = el("div", { class: "tags", input: keep }, adder);

  /** @param {string} name @param {string} value */
  function add(name, value) {
    const isConfigured = queue?.configured_keys.includes(`tags.${name}`);
    const readonly = locked || isConfigured;
    const row = [
      input("", name, { "aria-label": "Tag name", placeholder: "name", readonly }),
      input("", value, { "aria-label": "Tag value", placeholder: "value", readonly }),
    ];
    const remove = () => {
      rows.delete(row);
      line.remove();
      adder.focus();
      keep();
    };
    const line = el("div", {}, row, isConfigured ? el("small", { class: "muted" }, CONFIGURED) : !locked && button("Remove", remove));
    rows.add(row);
    adder.before(line);
    return row[0];
  }
  for (const [name, value] of JSON.parse(kept.get("tags", base) ?? base)) add(name, value);

  const entered = () => [...rows].map((row) => row.map(typed)).filter((row) => row.some(Boolean));

  /** A tag that has been removed is null. */
  function differences() {
    const after = new Map(entered().map(([name, value]) => [name, value]));
    const changed = [...before.keys(), ...after.keys()].filter((name) => before.get(name) !== after.get(name));
    return changed.map((name) => [name, after.get(name) ?? null]);
  }

  function changes() {
    const names = entered().map(([name]) => name);
    if (new Set(names).size < names.length) throw new Problem(400, { detail: "two tags have the same name" });
    return differences().length ? { tags: Object.fromEntries(differences()) } : {};
  }
  return { element, changes };
}
