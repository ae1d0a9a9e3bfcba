// Verifies a pushed request with the Standard Webhooks library, and prints its payload. The request comes as JSON on standard input.

import { json } from "node:stream/consumers";

import { Webhook } from "standardwebhooks";

const { secret, headers, body } = await json(process.stdin);
console.log(JSON.stringify(new Webhook(secret).verify(body, headers)));
