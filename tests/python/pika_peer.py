"""An ordinary pika caller or server, with the arguments of tests/node/amqp.mjs."""

import sys
from uuid import uuid4

import pika

role, url, queue, *call = sys.argv[1:]
channel = pika.BlockingConnection(pika.URLParameters(url)).channel()
correlation_id = str(uuid4())


def on_request(channel, method, properties, body):
    echoed = pika.BasicProperties(correlation_id=properties.correlation_id)
    channel.basic_publish("", properties.reply_to, body.decode().upper(), echoed)
    channel.basic_ack(method.delivery_tag)


def on_reply(channel, _method, properties, body):
    if properties.correlation_id == correlation_id:
        sys.stdout.buffer.write(body)
        channel.stop_consuming()


if role == "serve":
    channel.basic_consume(queue, on_request)
else:
    style, body = call
    reply_to = "amq.rabbitmq.reply-to" if style == "direct" else channel.queue_declare("", exclusive=True).method.queue
    channel.basic_consume(reply_to, on_reply, auto_ack=True)
    channel.basic_publish("", queue, body, pika.BasicProperties(reply_to=reply_to, correlation_id=correlation_id))
channel.start_consuming()
