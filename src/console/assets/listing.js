// One page of messages, with check boxes and the buttons that act on those that are checked.

/** @import {Child} from "./dom.js" */
/** @import {Page} from "./types.js" */
/** @import {Column} from "./widgets.js" */
import { el, fill } from "./dom.js";
import { clock, count } from "./format.js";
import { visit } from "./memory.js";
import { button, href, linkButton, table } from "./widgets.js";

/**
 * @template {{id?: string, position?: string}} T
 * @param {T[]} messages
 * @param {object} parts
 * @param {Column<T>[]} parts.columns
 * @param {{verb: string, destructive?: boolean, run: (chosen: T[]) => void}[]} parts.actions
 * @param {Child} parts.forAll Buttons that reach beyond this page.
 * @param {Set<T>} [parts.allowed] The messages that the token may act on, if not all.
 * @param {(item: T) => string | undefined} [parts.nameOf]
 * @param {(item: T) => Child} [parts.details]
 */
export function listing(messages, { columns, actions, forAll, allowed, nameOf = (it) => it.id, details }) {
  const choices = actions.length ? [...(allowed ?? messages)] : [];
  const boxes = new Map(choices.map((it) => [it, el("input", { type: "checkbox", "aria-label": `Select ${nameOf(it)}` })]));
  const all = el("input", { type: "checkbox" });
  const tally = el("span");
  const chosen = () => choices.filter((it) => boxes.get(it)?.checked);
  const buttons = actions.map((it) => button(it.verb, () => it.run(chosen()), it.destructive ? "danger" : "primary"));

  function update() {
    const { length } = chosen();
    all.checked = length === choices.length;
    all.indeterminate = length > 0 && !all.checked;
    fill(tally, length ? `${count(length)} of ${count(choices.length)} selected` : `Select all ${count(choices.length)}`);
    for (const each of buttons) each.disabled = !length;
  }
  all.addEventListener("change", () => {
    for (const box of boxes.values()) box.checked = all.checked;
    update();
  });
  for (const box of boxes.values()) box.addEventListener("change", update);
  update();

  const shown = [...columns];
  if (choices.length) shown.unshift({ title: "", kind: "check", cell: (it) => boxes.get(it) });
  if (details) shown.push(detailsColumn(details, shown.length + 1));
  const tools = el("div", { class: "tools" }, el("label", {}, all, tally), buttons, el("div", { class: "buttons" }, forAll));
  return el("div", { class: "card" }, choices.length > 0 && tools, table(shown, messages));
}

/**
 * A column of buttons that each open a row beneath their own. Rows that were open are open again after Back.
 * @template {{id?: string, position?: string}} T
 * @param {(item: T) => Child} details It is called only when a row opens.
 * @param {number} colspan
 * @returns {Column<T>}
 */
export function detailsColumn(details, colspan) {
  const { opened } = visit();
  function cell(/** @type {T} */ item) {
    const [key, row] = [item.position ?? item.id ?? "", el("tr", { class: "details" })];
    const toggle = el("button", { type: "button", class: "quiet", "aria-expanded": "false" }, "Details");
    function show(/** @type {boolean} */ open) {
      opened[open ? "add" : "delete"](key);
      toggle.setAttribute("aria-expanded", String(open));
      fill(row, open && el("td", { colspan }, details(item)));
      if (open) toggle.closest("tr")?.after(row);
      else row.remove();
    }
    toggle.addEventListener("click", () => show(!row.parentNode));
    // The button is not in its row yet.
    if (opened.has(key)) queueMicrotask(() => show(true));
    return toggle;
  }
  return { title: "", kind: "end", cell };
}

/** @param {string} view @param {URLSearchParams} params @param {Page<unknown>} page */
export function pager(view, params, { messages, next }) {
  const to = (/** @type {string} */ cursor) => href(view, { ...Object.fromEntries(params), cursor });
  return el(
    "div",
    { class: "pager" },
    el("p", { class: "muted" }, `${messages.length ? "Oldest first, as" : "As"} of ${clock(Date.now())}.`),
    params.has("cursor") && linkButton("First page", to("")),
    next && linkButton("Next page", to(next)),
  );
}
