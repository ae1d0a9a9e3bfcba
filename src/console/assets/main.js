// Starts the console, and shows the view that the address names.

/** @import {View} from "./types.js" */
import { hasToken, session, setToken } from "./api.js";
import { dead } from "./dead.js";
import { el, fill, patch } from "./dom.js";
import { overallHealth } from "./health.js";
import { journal } from "./journal.js";
import { message } from "./message.js";
import { monitor, startMonitor, stopMonitor } from "./monitor.js";
import { newQueue } from "./new-queue.js";
import { overview } from "./overview.js";
import { queue } from "./queue.js";
import { queues } from "./queues.js";
import { scheduled } from "./scheduled.js";
import { send } from "./send.js";
import { signIn } from "./sign-in.js";
import { href } from "./widgets.js";

/**
 * A view with no title is not in the menu, and marks the one that it is `under`.
 * @type {{path: string, title?: string, under?: string, view: View}[]}
 */
const VIEWS = [
  { path: "", title: "Overview", view: overview },
  { path: "queues", title: "Queues", view: queues },
  { path: "queue", under: "queues", view: queue },
  { path: "new-queue", under: "queues", view: newQueue },
  { path: "dead", title: "Dead letters", view: dead },
  { path: "scheduled", title: "Scheduled", view: scheduled },
  { path: "journal", title: "Journal", view: journal },
  { path: "message", title: "Message", view: message },
  { path: "send", title: "Send", view: send },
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

function showView() {
  if (!admitted) return;
  leave();
  const [, path, query] = /^#\/([^?]*)(.*)$/.exec(location.hash) ?? [];
  const current = VIEWS.find((it) => it.path === path) ?? VIEWS[0];
  const [menu, marked] = [VIEWS.filter((it) => it.title), current.under ?? current.path];
  patch(nav, menu.map((it) => el("a", { href: href(it.path), "aria-current": it.path === marked && "page" }, it.title)));
  fill(main, current.view(new URLSearchParams(query), leaving.signal));
  main.querySelector("h1")?.focus({ preventScroll: true });
  scrollTo(0, 0);
}

function showHealth() {
  const [tone, text] = overallHealth();
  patch(health, el("a", { class: `badge ${tone}`, href: href("") }, text));
  document.title = `${text} · Consign`;
}

/** @param {boolean} refused */
function askForToken(refused) {
  admitted = false;
  leave();
  stopMonitor();
  setToken("");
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

addEventListener("hashchange", showView);
monitor.events.addEventListener("change", showHealth);
session.addEventListener("unauthenticated", () => askForToken(hasToken()));
signOut.addEventListener("click", () => askForToken(false));
start();
