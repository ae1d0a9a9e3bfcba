// Requests to the gateway, and the token that goes with them.

/** One origin can have several gateways, under prefixes. */
const TOKEN_KEY = `consign-token ${location.pathname}`;

/** For how long a request waits for its answer, so that a frozen gateway does not leave a view waiting for good. */
const PATIENCE = 30_000;
/** The same for work that the gateway gives up to five minutes. */
export const LONG = 330_000;

/** @typedef {Record<string, string | undefined>} Query */

/** It fires "unauthenticated" when the gateway wants a token, or another one. */
export const session = new EventTarget();

/** An error's document. `status` is 0 when no answer came. */
export class Problem extends Error {
  /**
   * @param {number} status
   * @param {{code?: string, detail: string, count?: number, failed?: number, may_repeat?: boolean, results?: {id?: string}[]}} body
   */
  constructor(status, body) {
    super(body.detail);
    this.status = status;
    this.code = body.code ?? "";
    this.count = body.count;
    this.failed = body.failed;
    this.mayRepeat = body.may_repeat;
    this.results = body.results;
  }
}

/** @param {unknown} error */
export function asProblem(error) {
  return error instanceof Problem ? error : new Problem(-1, { detail: String(error) });
}

/** Whether the request may have been carried out. A 5xx with no code is a proxy's. @param {unknown} error */
export function isInDoubt(error) {
  const { status, code } = asProblem(error);
  return status === 0 || code === "outcome-unknown" || (status >= 500 && !code);
}

/** A browser that blocks storage keeps the token only until the page is reloaded. */
function storage() {
  try {
    return sessionStorage;
  } catch {
    return null;
  }
}

let token = storage()?.getItem(TOKEN_KEY) ?? "";

export const hasToken = () => token !== "";

/** @param {string} secret Empty to forget it. */
export function setToken(secret) {
  token = secret;
  if (secret) storage()?.setItem(TOKEN_KEY, secret);
  else storage()?.removeItem(TOKEN_KEY);
}

/** With its question mark, and without the values that are empty. @param {Query} query */
export function queryString(query) {
  const text = String(new URLSearchParams(Object.entries(query).flatMap(([name, it]) => (it ? [[name, it]] : []))));
  return text && `?${text}`;
}

/** A browser would resolve a name of one or two dots, and so ask for another route. @param {string} name */
export function segment(name) {
  if (name === "." || name === "..") throw new Problem(400, { detail: `a browser cannot put "${name}" in a path` });
  return encodeURIComponent(name);
}

/**
 * Keeps the digits of an integer that a double cannot hold, such as a 64-bit id in a header.
 * @param {string} _name @param {unknown} value @param {{source?: string}} [context]
 */
function exactly(_name, value, context) {
  return Number.isInteger(value) && !Number.isSafeInteger(value) ? (context?.source ?? value) : value;
}

/** @param {number} status @param {string} text */
function problemOf(status, text) {
  try {
    const body = JSON.parse(text);
    if (typeof body.detail === "string") return new Problem(status, body);
  } catch {
    // A proxy's own error page.
  }
  return new Problem(status, { detail: `the answer was HTTP ${status}, perhaps from a proxy in front of the gateway` });
}

/**
 * @typedef {object} Options
 * @property {Query} [query]
 * @property {object | string} [body] A string is JSON already.
 * @property {AbortSignal} [signal]
 * @property {number} [patience] In milliseconds.
 */

/** @param {string} method @param {string} path @param {Options} [options] */
export async function requestText(method, path, { query = {}, body, signal, patience = PATIENCE } = {}) {
  const sent = token;
  const late = new AbortController();
  const timer = setTimeout(() => late.abort(), patience);
  let response, text;
  try {
    response = await fetch(`.${path}${queryString(query)}`, {
      method,
      signal: signal ? AbortSignal.any([signal, late.signal]) : late.signal,
      cache: "no-store",
      headers: { ...(sent && { Authorization: `Bearer ${sent}` }), ...(body && { "Content-Type": "application/json" }) },
      body: typeof body === "object" ? JSON.stringify(body) : body,
    });
    text = await response.text();
  } catch {
    const waited = late.signal.aborted ? `no answer came in ${patience / 1000} s. Check` : "check";
    throw new Problem(0, { detail: `${waited} that it is running, and that this browser can reach it` });
  } finally {
    clearTimeout(timer);
  }
  if (response.ok) return text;
  if (response.status === 401 && sent === token) session.dispatchEvent(new Event("unauthenticated"));
  throw problemOf(response.status, text);
}

/** @param {string} method @param {string} path @param {Options} [options] @returns {Promise<any>} */
export async function request(method, path, options) {
  return JSON.parse(await requestText(method, path, options), exactly);
}
