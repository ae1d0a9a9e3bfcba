// A form that publishes one message.

/** @import {View} from "./types.js" */
import { ask } from "./actions.js";
import { Problem, asProblem, isInDoubt, request } from "./api.js";
import { el } from "./dom.js";
import { brokerField, field, form, input, isJson, jsonObjectArea, select } from "./fields.js";
import { moment } from "./format.js";
import { begin, dismissResults, results } from "./results.js";
import { failure, heading, href, linkButton, notice } from "./widgets.js";

/** The gateway waits 10 s for the broker's confirm. */
const PATIENCE = 20_000;
const REPEATING = { verb: "Send another", effect: "You have just sent this message. Consumers would get both." };
const IGNORING = { verb: "Send it anyway", effect: "A consumer that expects JSON will fail on it." };

/**
 * The latest send. Until it is known to be accepted, repeating it keeps its key, even from a later visit to the view.
 * @type {{form: string, key: string, state: "unknown" | "accepted"} | null}
 */
let last = null;
let busy = false;

export function forgetLastSend() {
  last = null;
}

/** `crypto.randomUUID` is missing from a page that came over plain HTTP. */
function newKey() {
  const random = [...crypto.getRandomValues(new Uint8Array(12))];
  return `console-${random.map((byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}

/** The headers go in as written, because parsing would round large integers. @param {Record<string, string>} values @param {string} key */
function batch({ kind, name, routing_key, content_type, correlation_id, group, delay, headers, body }, key) {
  const given = Object.entries({ [kind]: name, routing_key, content_type, correlation_id, group, delay }).filter(([, it]) => it);
  const message = JSON.stringify({ ...Object.fromEntries(given), body, idempotency_key: key });
  return `{"messages": [{"headers": ${headers.trim() || "{}"}, ${message.slice(1)}]}`;
}

/** Whether the body is meant as JSON, and is not. @param {Record<string, string>} values */
const isBrokenJson = ({ content_type: type, body }) => (/[/+]json\b/i.test(type) || /^\s*(\{|\[\s*[{["\d])/.test(body)) && !isJson(body);

/** The gateway names a field by its place in the batch, which the operator never sees. @param {unknown} error */
function refusal(error) {
  const { status, code, message } = asProblem(error);
  const detail = message.replace(/^(?:[\w ]+: )?messages\[0\](?:\.(\w+)|: )/, (_, name = "") => name.replaceAll("_", " "));
  return failure(new Problem(status, { code, detail }));
}

/** @param {string} id */
const timeline = (id) => linkButton("See its timeline", href("message", { id }));

/** @param {Record<string, string>} values */
async function publish(values) {
  const form = JSON.stringify(values);
  const earlier = last?.form === form && last.state === "unknown" ? last.key : null;
  const key = earlier ?? newKey();
  try {
    const answer = await request("POST", "/v1/publish", { query: { broker: values.broker }, body: batch(values, key), patience: PATIENCE });
    const [{ id, deliver_at: due }] = answer.results;
    last = { form, key, state: "accepted" };
    const detail = ["The broker took message ", el("code", {}, id), due ? `. It is due at ${moment(due)}.` : "."];
    return notice("good", due ? "Scheduled" : "Confirmed", detail, timeline(id));
  } catch (error) {
    const { code, results } = asProblem(error);
    const id = results?.[0].id;
    if (id && code === "confirm-timeout") {
      last = { form, key, state: "accepted" };
      const detail = "The broker has not confirmed it yet. The gateway keeps it and will send it, so do not send it again.";
      return notice("warn", "Pending", detail, timeline(id));
    }
    if (!isInDoubt(error) && !earlier) return refusal(error);
    last = { form, key, state: "unknown" };
    const detail = "Sending it again unchanged is safe, because it keeps its idempotency key.";
    return [refusal(error), notice("warn", "It may have been accepted", detail)];
  }
}

/** @type {View} */
export function send(params, signal) {
  const kind = select("kind", [["queue", "Queue"], ["exchange", "Exchange"]], "queue");
  const routingKey = input("routing_key", "", { disabled: true });
  const headers = jsonObjectArea("headers", '{"tenant": "a"}');
  kind.addEventListener("input", () => (routingKey.disabled = kind.value === "queue"));

  /** @param {Record<string, string>} values */
  async function isWanted(values) {
    if (last?.form === JSON.stringify(values)) return last.state === "unknown" || ask("Send the same message again?", REPEATING, signal);
    dismissResults();
    return !isBrokenJson(values) || ask("The body is not valid JSON", IGNORING, signal);
  }

  /** @param {Record<string, string>} values */
  async function submit(values) {
    if (busy) return;
    busy = true;
    if (await isWanted(values)) {
      const end = begin(`Send to ${values.kind} ${values.name}`, "Sending…");
      end(await publish(values));
      if (!signal.aborted) results.scrollIntoView({ block: "nearest" });
    }
    busy = false;
  }

  const row = (/** @type {(Node | null)[]} */ ...fields) => el("div", { class: "bar" }, fields);
  const element = form(
    "card stack",
    submit,
    row(
      field("Send to", kind),
      field("Name", input("name", params.get("queue"), { required: true }), "wide"),
      field("Routing key", routingKey, "wide"),
      brokerField(params.get("broker")),
    ),
    row(
      field("Content type", input("content_type", "text/plain"), "wide"),
      field("Correlation id", input("correlation_id", "", { placeholder: "optional" }), "wide"),
      field("Group", input("group", "", { placeholder: "optional" }), "wide"),
      field("Delay", input("delay", "", { placeholder: "optional, such as 30s" }), "wide"),
    ),
    field("Headers, as a JSON object", headers),
    field("Body", el("textarea", { name: "body", rows: 7, spellcheck: "false" })),
    row(el("button", { class: "primary" }, "Send")),
  );
  // When the browser refuses the form, the last send's result would pass for this one's.
  element.addEventListener("invalid", dismissResults, { capture: true });
  return [heading("Send a test message", "It is a real message: whoever consumes the destination will get it."), element, results];
}
