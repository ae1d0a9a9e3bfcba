// Starts the console, and shows the view that the address names.

/** @import {Right, View} from "./types.js" */
import { access, brokerNames, may } from "./access.js";
import { hasToken, session, setToken } from "./api.js";
import { dead } from "./dead.js";
import { el, fill, patch } from "./dom.js";
import { find } from "./find.js";
import { groups } from "./groups.js";
import { overallHealth } from "./health.js";
import { journal } from "./journal.js";
import { forgetVisits, visit } from "./memory.js";
import { message } from "./message.js";
import { monitor, startMonitor, stopMonitor } from "./monitor.js";
import { newQueue } from "./new-queue.js";
import { overview } from "./overview.js";
import { queue } from "./queue.js";
import { queues } from "./queues.js";
import { results } from "./results.js";
import { scheduled } from "./scheduled.js";
import { schedules } from "./schedules.js";
import { forgetLastSend, send } from "./send.js";
import { signIn } from "./sign-in.js";
import { href, notice } from "./widgets.js";

/**
 * @typedef {object} Route
 * @property {string} path
 * @property {View} view
 * @property {string} [title] Without one it is not in the menu, and marks the view that it is `under`.
 * @property {string} [under]
 * @property {Right[]} [needs] The token must have one of these on something.
 * @property {boolean} [oneBroker] It shows one broker, even if the address names none.
 */

/** @type {Route[]} */
const VIEWS = [
  { path: "", title: "Overview", view: overview },
  { path: "find", title: "Find", view: find, needs: ["inspect", "publish"] },
  { path: "message", under: "find", view: message, needs: ["inspect", "publish"] },
  { path: "queues", title: "Queues", view: queues, needs: ["inspect"], oneBroker: true },
  { path: "queue", under: "queues", view: queue, oneBroker: true },
  { path: "groups", under: "queues", view: groups, needs: ["inspect"], oneBroker: true },
  { path: "new-queue", under: "queues", view: newQueue, needs: ["manage"], oneBroker: true },
  { path: "dead", title: "Dead letters", view: dead, needs: ["inspect"], oneBroker: true },
  { path: "scheduled", title: "Scheduled", view: scheduled, needs: ["inspect", "publish"] },
  { path: "schedules", title: "Recurring", view: schedules, needs: ["inspect"], oneBroker: true },
  { path: "journal", title: "Journal", view: journal, needs: ["inspect", "publish"] },
  { path: "send", title: "Send", view: send, needs: ["publish"], oneBroker: true },
];

const [main, nav, health, signOut] = ["main", "nav", "health", "sign-out"].map(
  (id) => /** @type {HTMLElement} */ (document.getElementById(id)),
);
let leaving = new AbortController();
let admitted = false;

function leave() {
  leaving.abort();
  leaving = new AbortController();
}

/** @param {Route} route */
const isOpen = ({ view, needs }) => (view === overview ? (access.known?.monitor ?? true) : !needs || may(...needs));

/** Where a token that cannot see the overview starts, if anywhere. */
const otherStart = () => VIEWS.filter((it) => it.view === queues || it.view === find).findLast(isOpen);

/** The route that the address names, and its parameters. */
function addressed() {
  const [, path, query] = /^#\/([^?]*)(.*)$/.exec(location.hash) ?? [];
  const named = VIEWS.find((it) => it.path === path) ?? VIEWS[0];
  const [route, params, brokers] = [named.view === overview && !isOpen(named) ? (otherStart() ?? named) : named, new URLSearchParams(query), brokerNames()];
  // The gateway picks a broker by itself only if there is just one, or one is named `default`.
  if (route.oneBroker && !params.get("broker") && brokers.length > 1 && !brokers.includes("default")) params.set("broker", brokers[0]);
  return { route, params };
}

function showMenu() {
  if (!admitted) return;
  const { route } = addressed();
  const [menu, marked] = [VIEWS.filter((it) => it.title && isOpen(it)), route.under ?? route.path];
  patch(nav, menu.map((it) => el("a", { href: href(it.path), "aria-current": it.path === marked && "page" }, it.title)));
}

/** Goes back to where the operator was on this entry of the history, once the view has its content. @param {AbortSignal} signal */
function keepPlace(signal) {
  const here = visit();
  const { scroll } = here;
  scrollTo(0, scroll);
  if (scroll) main.addEventListener("loaded", () => scrollTo(0, scroll), { signal, once: true });
  signal.addEventListener("abort", () => (here.scroll = scrollY));
}

function showView() {
  if (!admitted) return;
  leave();
  showMenu();
  const [{ route, params }, { signal }] = [addressed(), leaving];
  if (isOpen(route)) fill(main, route.view(params, signal));
  else {
    const needs = route.needs ? `a grant to ${route.needs.join(" or ")}` : "monitor = true";
    fill(main, notice("plain", "Not for this token", `This view needs a token with ${needs}.`));
    access.events.addEventListener("change", showView, { signal });
  }
  if (!results.isConnected) main.prepend(results);
  main.querySelector("h1")?.focus({ preventScroll: true });
  keepPlace(signal);
}

function showHealth() {
  const [tone, text] = overallHealth();
  const link = isOpen(VIEWS[0]) ? { href: href("") } : { title: "It takes a token with monitor = true." };
  patch(health, el("a", { class: `badge ${tone}`, ...link }, text));
  document.title = `${text} · Consign`;
}

/** @param {boolean} refused */
function askForToken(refused) {
  admitted = false;
  leave();
  stopMonitor();
  setToken("");
  forgetVisits();
  forgetLastSend();
  fill(results);
  fill(nav);
  fill(health);
  signOut.hidden = true;
  document.title = "Sign in · Consign";
  fill(main, signIn(refused, (secret) => {
    setToken(secret);
    start();
  }));
  main.querySelector("input")?.focus();
}

async function start() {
  const { signal } = leaving;
  fill(main, el("p", { class: "empty muted", "aria-busy": "true" }, "Connecting…"));
  await startMonitor();
  if (signal.aborted) return;
  admitted = true;
  signOut.hidden = !hasToken();
  showView();
}

history.scrollRestoration = "manual";
addEventListener("hashchange", showView);
access.events.addEventListener("change", showMenu);
monitor.events.addEventListener("change", showHealth);
session.addEventListener("unauthenticated", () => askForToken(hasToken()));
signOut.addEventListener("click", () => askForToken(false));
start();
