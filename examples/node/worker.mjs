#!/usr/bin/env node
// Works through a queue, one message at a time. SIGTERM or Ctrl-C stops it after the current one.
//
// Usage: worker.mjs QUEUE
import { setTimeout as sleep } from "node:timers/promises";

const GATEWAY = (process.env.CONSIGN_URL ?? "http://127.0.0.1:8470").replace(/\/+$/, "");
const TOKEN = process.env.CONSIGN_TOKEN;
const VISIBILITY_MS = 1000 * Number(process.env.VISIBILITY ?? 30); // until a dead worker's message comes again

/** @typedef {{receipt: string, body: string, idempotency_key?: string, message_id?: string}} Message */
/** @typedef {{messages?: Message[], code?: string, detail?: string, retryable?: boolean, pauseMs: number}} Answer */

/** No further attempt could succeed. */
class BadMessageError extends Error {}

/**
 * Your work goes here. Any message can come twice, so record `key` in the same transaction as the effect.
 * Do not block the event loop: the lease is extended on it.
 * @param {string} key
 * @param {Buffer} body
 */
async function handle(key, body) {
  /** @type {{seconds?: number, fail?: boolean}} */
  let job;
  try {
    job = JSON.parse(body.toString());
  } catch {
    throw new BadMessageError("the body is not JSON");
  }
  console.log("started", key);
  await sleep(1000 * (job.seconds ?? 0));
  if (job.fail) throw new Error("the job failed");
  console.log("finished", key);
}

/**
 * Gives the gateway's answer, which has `code` if it failed, and the pause before another try.
 * @param {string} queue
 * @param {string} verb
 * @param {object} fields
 * @returns {Promise<Answer>}
 */
async function call(queue, verb, fields, timeoutMs = VISIBILITY_MS / 4) {
  /** @type {Answer} */
  let answer;
  try {
    const response = await fetch(`${GATEWAY}/v1/queues/${encodeURIComponent(queue)}/${verb}`, {
      method: "POST",
      headers: { "Content-Type": "application/json", ...(TOKEN ? { Authorization: `Bearer ${TOKEN}` } : {}) },
      body: JSON.stringify(fields),
      signal: AbortSignal.timeout(timeoutMs),
    });
    answer = /** @type {Answer} */ (await response.json());
    if (!["messages", "results", "retryable"].some((field) => field in answer)) {
      throw new Error(`HTTP ${response.status} is not from the gateway`);
    }
    answer.pauseMs = 1000 * (Number(response.headers.get("Retry-After")) || 1);
  } catch (error) {
    answer = { code: "no-answer", detail: String(error), retryable: true, pauseMs: 1000 };
  }
  if (answer.code) console.error(`${verb}: ${answer.code}: ${answer.detail}`);
  return answer;
}

/**
 * Repeating a settle is safe. So is giving up, or `lease-expired`: the message then comes again.
 * @param {string} queue
 * @param {"ack" | "nack" | "reject" | "release"} verb
 * @param {string} receipt
 * @param {string} [reason]
 */
async function settle(queue, verb, receipt, reason) {
  // A lease goes on while its gateway restarts.
  const deadline = performance.now() + VISIBILITY_MS + 60_000;
  for (;;) {
    const answer = await call(queue, verb, { receipts: [receipt], reason });
    if (!answer.retryable || performance.now() > deadline) return;
    await sleep(answer.pauseMs);
  }
}

/**
 * @param {string} queue
 * @param {Message} message
 */
async function processMessage(queue, { receipt, body, idempotency_key, message_id }) {
  // Extends early enough to survive a lost request. If the lease is lost, the work still runs to its end.
  const extending = setInterval(async () => {
    const answer = await call(queue, "extend", { receipts: [receipt], visibility: `${VISIBILITY_MS}ms` });
    if (answer.code && !answer.retryable) clearInterval(extending);
  }, VISIBILITY_MS / 4);
  try {
    const key = idempotency_key ?? message_id;
    if (!key) throw new BadMessageError("it has no key or message_id to tell a repeat by");
    await handle(key, Buffer.from(body, "base64"));
  } catch (error) {
    console.error(`failed: ${error}`);
    const reason = Buffer.from(String(error)).toString("utf8", 0, 1024);
    return settle(queue, error instanceof BadMessageError ? "reject" : "nack", receipt, reason);
  } finally {
    clearInterval(extending);
  }
  return settle(queue, "ack", receipt);
}

/** @param {string} queue */
async function work(queue) {
  let stopping = false;
  for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, () => (stopping = true));
  while (!stopping) {
    // A stop waits for the pull: hanging up could strand a lease that is on its way.
    const pull = { wait: "5s", visibility: `${VISIBILITY_MS}ms`, body_encoding: "base64" };
    const answer = await call(queue, "pull", pull, 30_000);
    if (answer.code) {
      if (!answer.retryable) return 1;
      await sleep(answer.pauseMs);
    }
    for (const message of answer.messages ?? []) {
      await (stopping ? settle(queue, "release", message.receipt) : processMessage(queue, message));
    }
  }
  return 0;
}

if (process.argv.length !== 3) {
  console.error("usage: worker.mjs QUEUE");
  process.exit(2);
}
process.exitCode = await work(process.argv[2]);
