// Asks for a token.

import { el } from "./dom.js";
import { field, form, input } from "./fields.js";
import { notice } from "./widgets.js";

/** @param {boolean} refused Whether the last one was. @param {(secret: string) => void} submit */
export function signIn(refused, submit) {
  const shape = { pattern: "\\s*[!-~]+\\s*", title: "A secret has only visible ASCII characters, and no spaces." };
  return form(
    "card stack sign-in",
    ({ token }) => submit(token),
    el("h1", {}, "Sign in"),
    el("p", { class: "muted" }, "This gateway needs a token. The console keeps it in this tab only, and can do what its grants allow."),
    refused && el("div", { role: "alert" }, notice("bad", "The gateway does not know that token")),
    field("Token", input("token", "", { type: "password", required: true, ...shape })),
    el("button", { class: "primary" }, "Sign in"),
  );
}
