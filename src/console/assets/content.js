// A message's properties, headers and body. What is too long for a page is cut, and the whole body can be saved.

/** @import {Content} from "./types.js" */
import { el } from "./dom.js";
import { bytes, count, cut } from "./format.js";
import { button, facts } from "./widgets.js";

const MAX_TEXT = 20_000;
const MAX_BINARY = 1024;
const MAX_HEADERS = 200;
const MAX_HEADER_TEXT = 2000;
const ROW = 8;

/** @param {Content} message */
export function destination({ queue, exchange, routing_key: key }) {
  return exchange ? `exchange ${exchange}${key ? `, key ${key}` : ""}` : `queue ${queue ?? key}`;
}

/** @param {Content} message @returns {[string, string | undefined][]} */
export function properties(message) {
  return [
    ["Sent to", destination(message)],
    ["Message id", message.message_id === message.id ? undefined : message.message_id],
    ["Correlation id", message.correlation_id],
    ["Group", message.group],
    ["Idempotency key", message.idempotency_key],
    ["Type", message.type],
    ["Reply to", message.reply_to],
    ["Priority", message.priority?.toString()],
    ["Content type", message.content_type],
    ["Encoding", message.content_encoding],
  ];
}

/** @param {Content} message */
export function headers({ headers = {} }) {
  const all = Object.entries(headers);
  const text = (/** @type {unknown} */ value) => (value && typeof value === "string" ? value : JSON.stringify(value));
  const list = facts(all.slice(0, MAX_HEADERS).map(([name, value]) => [name, cut(text(value), MAX_HEADER_TEXT)]));
  list.classList.add("mono");
  const rest = all.length > MAX_HEADERS && el("p", { class: "muted" }, `And ${count(all.length - MAX_HEADERS)} more.`);
  return all.length ? [list, rest] : el("p", { class: "muted" }, "None.");
}

/** @param {Uint8Array} data */
function hexDump(data) {
  const rows = Array.from({ length: Math.ceil(data.length / ROW) }, (_, row) => [...data.subarray(row * ROW, (row + 1) * ROW)]);
  const hex = (/** @type {number} */ byte) => byte.toString(16).padStart(2, "0");
  const letter = (/** @type {number} */ byte) => (byte >= 32 && byte < 127 ? String.fromCharCode(byte) : ".");
  return rows.map((row) => `${row.map(hex).join(" ").padEnd(ROW * 3)} ${row.map(letter).join("")}`).join("\n");
}

/** The type is never the message's own, so that a browser will not run it. @param {Uint8Array<ArrayBuffer>} data @param {string} id */
function save(data, id) {
  const address = URL.createObjectURL(new Blob([data], { type: "application/octet-stream" }));
  el("a", { href: address, download: `${id}.bin` }).click();
  URL.revokeObjectURL(address);
}

/** @param {Content} message */
export function body({ id, body, body_encoding }) {
  if (body === undefined) return el("p", { class: "muted" }, "The journal no longer has the body.");
  if (body === "") return el("p", { class: "muted" }, "The body is empty.");
  const binary = body_encoding === "base64";
  const data = binary ? Uint8Array.from(atob(body), (it) => it.charCodeAt(0)) : new TextEncoder().encode(body);
  const whole = binary ? data.length <= MAX_BINARY : body.length <= MAX_TEXT;
  const about = `${bytes(data.length)}${binary ? ", not text" : ""}${whole ? "" : "; only the start is shown"}`;
  return [
    el("pre", { tabindex: 0 }, binary ? hexDump(data.subarray(0, MAX_BINARY)) : cut(body, MAX_TEXT)),
    el("div", { class: "pager" }, el("p", { class: "muted" }, about), button("Save the body", () => save(data, id ?? "body"))),
  ];
}
