// One page of messages, with check boxes and the buttons that act on those that are checked.

/** @import {Child} from "./dom.js" */
/** @import {Page} from "./types.js" */
/** @import {Column} from "./widgets.js" */
import { el, fill } from "./dom.js";
import { clock, count, plural } from "./format.js";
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

/** What an address needs to show the first page. */
export const FIRST_PAGE = { cursor: "", earlier: "" };

/**
 * The API's cursors go only forwards, so the address carries those of the earlier pages.
 * @param {string} view @param {URLSearchParams} params @param {string | undefined} next @param {string} extent What the page has.
 */
export function pager(view, params, next, extent) {
  const [cursor, earlier] = [params.get("cursor"), new URLSearchParams(params.get("earlier") ?? "").getAll("c")];
  /** @param {string[]} cursors Of every page after the first, up to the one to show. */
  function to(cursors) {
    const others = new URLSearchParams(cursors.slice(0, -1).map((it) => ["c", it]));
    return href(view, { ...Object.fromEntries(params), cursor: cursors.at(-1), earlier: String(others) });
  }
  return el(
    "div",
    { class: "pager" },
    el("p", { class: "muted" }, `${extent}, as of ${clock(Date.now())}.`),
    cursor && [linkButton("First page", to([])), linkButton("Previous page", to(earlier))],
    next && linkButton("Next page", to(cursor ? [...earlier, cursor, next] : [next])),
  );
}

/** The pager of the journal's messages. @param {string} view @param {URLSearchParams} params @param {Page<unknown>} page */
export function messagePager(view, params, { messages, next, total = 0, total_truncated: isMore }) {
  return pager(view, params, next, `Showing ${count(messages.length)} of ${isMore ? "at least " : ""}${plural(total, "message")}, oldest first`);
}
