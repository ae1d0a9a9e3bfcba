// Numbers, sizes and times as people read them.

const WHOLE = new Intl.NumberFormat("en");
const ROUNDED = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

/** @param {number} value */
export const count = (value) => WHOLE.format(value);

/** @param {number} value */
export const rounded = (value) => ROUNDED.format(value);

/** @param {number} value @param {string} noun */
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {number} value */
export function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), units.length - 1);
  return `${rounded(value / 1024 ** power)} ${units[power]}`;
}

/** @param {number} seconds */
export const latency = (seconds) => (seconds < 1 ? `${rounded(seconds * 1000)} ms` : `${rounded(seconds)} s`);

/** @param {number} milliseconds */
export function span(milliseconds) {
  const seconds = Math.max(0, Math.floor(milliseconds / 1000));
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 2 * 3600) return `${Math.floor(seconds / 60)} min`;
  if (seconds < 2 * 86400) return `${Math.floor(seconds / 3600)} h`;
  return `${Math.floor(seconds / 86400)} days`;
}

/** @param {string} time */
export const age = (time) => span(Date.now() - Date.parse(time));

/** In UTC, like the gateway's log. @param {string | number} time @param {boolean} [precise] */
export function moment(time, precise = false) {
  return `${new Date(time).toISOString().slice(0, precise ? 23 : 19).replace("T", " ")} UTC`;
}

/** @param {number} time */
export const clock = (time) => moment(time).slice(11);

/** @param {string} text @param {number} length */
export const cut = (text, length) => (text.length > length ? `${text.slice(0, length)}…` : text);

/** Like `cut`, but it starts near one of the words if none is in the start. @param {string} text @param {string} words @param {number} length */
export function excerpt(text, words, length) {
  const lower = text.toLowerCase();
  const ends = words.toLowerCase().split(/\s+/).flatMap((word) => (word && lower.includes(word) ? [lower.indexOf(word) + word.length] : []));
  const end = ends.length ? Math.min(...ends) : 0;
  return end > length ? `…${cut(text.slice(end - Math.floor(length * 0.7)), length)}` : cut(text, length);
}

/** The gateway's details start in lower case and have no full stop. @param {string} text */
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");
