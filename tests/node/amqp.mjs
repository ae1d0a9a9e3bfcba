// An ordinary amqplib caller or server, which knows nothing of the gateway. tests/python/test_requests.py runs this.
//
//   amqp.mjs serve URL QUEUE
//   amqp.mjs call URL QUEUE direct|exclusive BODY

import { randomUUID } from "node:crypto";

import amqp from "amqplib";

const [role, url, queue, style, body] = process.argv.slice(2);
const connection = await amqp.connect(url);
const channel = await connection.createChannel();

if (role === "serve") {
  await channel.consume(queue, (request) => {
    const { replyTo, correlationId } = request.properties;
    channel.sendToQueue(replyTo, Buffer.from(request.content.toString().toUpperCase()), { correlationId });
    channel.ack(request);
  });
} else {
  const replyTo = style === "direct" ? "amq.rabbitmq.reply-to" : (await channel.assertQueue("", { exclusive: true })).queue;
  const correlationId = randomUUID();
  const onReply = async (reply) => {
    if (reply.properties.correlationId !== correlationId) return;
    process.stdout.write(reply.content);
    await connection.close();
  };
  await channel.consume(replyTo, onReply, { noAck: true });
  channel.sendToQueue(queue, Buffer.from(body), { replyTo, correlationId });
}
