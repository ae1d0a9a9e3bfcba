// The AWS SDK for JavaScript and sqs-consumer against a gateway. tests/python/test_sqs.py runs this.
//
// The SDK throws if the digest of a body is wrong. It does not check that of the attributes, so this file does.

import assert from "node:assert/strict";
import { createHash, randomUUID } from "node:crypto";
import { once } from "node:events";
import { after, test } from "node:test";

import { QueueDoesNotExist, SQS } from "@aws-sdk/client-sqs";
import { Consumer } from "sqs-consumer";

const { SQS_ENDPOINT: endpoint, SQS_KEY: accessKeyId, SQS_SECRET: secretAccessKey } = process.env;
assert.ok(endpoint && accessKeyId && secretAccessKey, "set SQS_ENDPOINT, SQS_KEY and SQS_SECRET");
const region = "eu-north-1";
const sqs = new SQS({ endpoint, region, credentials: { accessKeyId, secretAccessKey }, maxAttempts: 1 });
after(() => sqs.destroy());

const TEXT = 'Åsa sa "hej" <&> 日本語 🐇\r\n\t';
const ATTRIBUTES = {
  Zone: { DataType: "String", StringValue: TEXT },
  amount: { DataType: "Number.sek", StringValue: "12.50" },
  "raw.bytes": { DataType: "Binary", BinaryValue: new Uint8Array([0, 255, 10]) },
};

function digestOf(attributes) {
  const hash = createHash("md5");
  const add = (part) => {
    const length = Buffer.alloc(4);
    length.writeUInt32BE(Buffer.byteLength(part));
    hash.update(length).update(part);
  };
  for (const name of Object.keys(attributes).sort()) {
    const { DataType, StringValue, BinaryValue } = attributes[name];
    add(name);
    add(DataType);
    hash.update(Buffer.of(BinaryValue ? 2 : 1));
    add(BinaryValue ?? StringValue);
  }
  return hash.digest("hex");
}

async function createQueue(t) {
  const { QueueUrl } = await sqs.createQueue({ QueueName: `js-${randomUUID()}` });
  t.after(() => sqs.deleteQueue({ QueueUrl }));
  return QueueUrl;
}

async function receive(QueueUrl, count, MessageAttributeNames) {
  const messages = [];
  while (messages.length < count) {
    const request = { QueueUrl, MessageAttributeNames, MaxNumberOfMessages: 10, WaitTimeSeconds: 20 };
    const { Messages } = await sqs.receiveMessage(request);
    assert.ok(Messages, `only ${messages.length} of ${count} messages came`);
    messages.push(...Messages);
  }
  return messages;
}

async function assertEmpty(QueueUrl) {
  const { Attributes } = await sqs.getQueueAttributes({ QueueUrl, AttributeNames: ["All"] });
  assert.equal(Attributes.ApproximateNumberOfMessagesNotVisible, "0");
  assert.equal((await sqs.receiveMessage({ QueueUrl })).Messages, undefined);
}

test("one message, with the digest of only the attributes that are asked for", async (t) => {
  const QueueUrl = await createQueue(t);
  const sent = await sqs.sendMessage({ QueueUrl, MessageBody: TEXT, MessageAttributes: ATTRIBUTES });
  assert.equal(sent.MD5OfMessageAttributes, digestOf(ATTRIBUTES));

  const [message] = await receive(QueueUrl, 1, ["Zone", "raw.*"]);
  const wanted = { Zone: ATTRIBUTES.Zone, "raw.bytes": ATTRIBUTES["raw.bytes"] };
  assert.deepEqual([message.MessageId, message.Body, message.MessageAttributes], [sent.MessageId, TEXT, wanted]);
  assert.equal(message.MD5OfMessageAttributes, digestOf(wanted));
  await sqs.deleteMessage({ QueueUrl, ReceiptHandle: message.ReceiptHandle });
  await assertEmpty(QueueUrl);
});

test("batches", async (t) => {
  const QueueUrl = await createQueue(t);
  const entry = (_, n) => ({ Id: `${n}`, MessageBody: `${n} ${TEXT}`, MessageAttributes: ATTRIBUTES });
  const { Successful } = await sqs.sendMessageBatch({ QueueUrl, Entries: Array.from({ length: 10 }, entry) });

  const messages = await receive(QueueUrl, 10, ["All"]);
  assert.deepEqual(
    new Map(messages.map((it) => [it.MessageId, [it.Body, it.MessageAttributes, it.MD5OfMessageAttributes]])),
    new Map(Successful.map((it) => [it.MessageId, [`${it.Id} ${TEXT}`, ATTRIBUTES, digestOf(ATTRIBUTES)]])),
  );
  const Entries = messages.map(({ MessageId, ReceiptHandle }) => ({ Id: MessageId, ReceiptHandle }));
  assert.equal((await sqs.deleteMessageBatch({ QueueUrl, Entries })).Successful.length, 10);
  await assertEmpty(QueueUrl);
});

test("a missing queue is the SDK's own error", async () => {
  await assert.rejects(sqs.getQueueUrl({ QueueName: "js-missing" }), QueueDoesNotExist);
});

test("sqs-consumer works a queue, and a job that fails comes again", { timeout: 30_000 }, async (t) => {
  const queueUrl = await createQueue(t);
  const jobs = ["a", "b", "flaky", "c"];
  await sqs.sendMessageBatch({ QueueUrl: queueUrl, Entries: jobs.map((Id) => ({ Id, MessageBody: Id })) });

  const [attempts, failures] = [[], []];
  const consumer = Consumer.create({
    sqs,
    region,
    queueUrl,
    batchSize: 3,
    terminateVisibilityTimeout: true,
    messageSystemAttributeNames: ["ApproximateReceiveCount"],
    async handleMessage(message) {
      attempts.push(`${message.Body} ${message.Attributes.ApproximateReceiveCount}`);
      if (attempts.at(-1) === "flaky 1") throw new Error("not this time");
      return message;
    },
  });
  t.after(() => consumer.stop({ abort: true }));
  consumer.on("processing_error", (_, message) => failures.push(message.Body));
  await new Promise((resolve, reject) => {
    let left = jobs.length;
    consumer.on("error", reject);
    consumer.on("message_processed", () => --left === 0 && resolve());
    consumer.start();
  });
  const stopped = once(consumer, "stopped");
  consumer.stop({ abort: true });
  await stopped;

  assert.deepEqual(attempts.sort(), ["a 1", "b 1", "c 1", "flaky 1", "flaky 2"]);
  assert.deepEqual(failures, ["flaky"]);
  await assertEmpty(queueUrl);
});
