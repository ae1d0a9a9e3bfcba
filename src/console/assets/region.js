// A part of a view that is loaded on demand. Only the latest load is shown.

/** @import {Child} from "./dom.js" */
import { access } from "./access.js";
import { asProblem } from "./api.js";
import { el, fill } from "./dom.js";
import { button, failure } from "./widgets.js";

const RETRY_AFTER = 3000;
/** A costly load that failed after this long had begun its work, so only the operator repeats it. */
const BEGUN_AFTER = 10_000;

/**
 * An error does not outlast its cause: the load is repeated while the fault may pass, and when the token's rights change.
 * The element fires "loaded", which bubbles, when it has its content.
 * @param {AbortSignal} left
 * @param {(signal: AbortSignal) => Promise<Child>} load
 * @param {{waiting?: string, costly?: boolean, remedy?: (code: string) => Child}} [options]
 */
export function region(left, load, { waiting = "Loading…", costly, remedy } = {}) {
  const element = el("div", { class: "stack" });
  let latest = new AbortController();

  /** @param {unknown} error @param {number} took @param {AbortSignal} signal */
  function showFailure(error, took, signal) {
    const { status, code } = asProblem(error);
    const mayPass = status === 0 || status === 429 || status >= 500;
    if (mayPass && !(costly && took > BEGUN_AFTER)) setTimeout(() => signal.aborted || update(), RETRY_AFTER);
    access.events.addEventListener("change", update, { signal });
    const alert = el("div", { role: "alert" }, failure(error, remedy?.(code) || (status !== 400 && button("Try again", reload))));
    // The same error again leaves the focus where it is, and is not read out again.
    if (!element.firstChild?.isEqualNode(alert)) fill(element, alert);
  }

  /** Loads again, and leaves the old content up meanwhile. */
  async function update() {
    if (left.aborted) return;
    latest.abort();
    latest = new AbortController();
    const [signal, began] = [AbortSignal.any([left, latest.signal]), Date.now()];
    try {
      const content = await load(signal);
      if (signal.aborted) return;
      fill(element, content);
      element.dispatchEvent(new Event("loaded", { bubbles: true }));
    } catch (error) {
      if (!signal.aborted) showFailure(error, Date.now() - began, signal);
    }
  }

  function reload() {
    fill(element, el("p", { class: "empty muted", "aria-busy": "true" }, waiting));
    return update();
  }

  reload();
  return { element, reload, update };
}
