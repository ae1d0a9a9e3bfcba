// A form that declares a queue.

/** @import {View} from "./types.js" */
import { failed } from "./actions.js";
import { request, segment } from "./api.js";
import { el } from "./dom.js";
import { brokerField, field, form, input, jsonObjectArea, select } from "./fields.js";
import { draft } from "./memory.js";
import { policyFields, tagFields } from "./queue-fields.js";
import { begin, results } from "./results.js";
import { go, heading, notice } from "./widgets.js";

/** @type {View} */
export function newQueue(params, signal) {
  const kept = draft();
  const [policy, tags] = [policyFields(), tagFields()];
  let busy = false;

  /** @param {Record<string, string>} values */
  async function declare({ name, broker, type, order, max_length: length, message_ttl: ttl, arguments: more }) {
    const limits = { max_length: length ? Number(length) : undefined, message_ttl: ttl || undefined };
    const settings = JSON.stringify({ type, ordered: order === "groups", ...limits, ...policy.changes(), ...tags.changes() });
    // The arguments go in as written, because parsing would round large integers.
    const body = `{"arguments": ${more.trim() || "{}"}, ${settings.slice(1)}`;
    await request("PUT", `/v1/queues/${segment(name)}`, { query: { broker, if_new: "true" }, body });
    kept.clear();
    if (!signal.aborted) go("queue", { name, broker });
  }

  /** @param {Record<string, string>} values */
  async function submit(values) {
    if (busy) return;
    busy = true;
    const end = begin(`Create ${values.name}`);
    end(await declare(values).then(() => notice("good", "Created"), failed));
    busy = false;
    if (!signal.aborted) results.scrollIntoView({ block: "nearest" });
  }

  return [
    heading("New queue", "Its type, order, limits and arguments are fixed. Its policy and tags can be changed later."),
    form(
      "card stack",
      submit,
      el(
        "div",
        { class: "grid" },
        field("Name", input("name", "", { required: true })),
        brokerField(params.get("broker")),
        field("Type", select("type", [["quorum", "quorum"], ["classic", "classic"]], "quorum")),
        field("Order", select("order", [["none", "none"], ["groups", "by group"]], "none")),
        field("Max length", input("max_length", "", { type: "number", min: 0, placeholder: "no limit" })),
        field("Message TTL", input("message_ttl", "", { placeholder: "none" })),
      ),
      field("Arguments, as a JSON object", jsonObjectArea("arguments", '{"x-max-length-bytes": 1000000}')),
      el("div", {}, el("h2", {}, "Policy"), policy.element),
      el("div", {}, el("h2", {}, "Tags"), tags.element),
      el("div", { class: "buttons" }, el("button", { class: "primary" }, "Create")),
    ),
    results,
  ];
}
