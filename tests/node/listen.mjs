// Prints the events that a stock EventSource gets from a URL. tests/python/test_broadcasts.py runs this.

import { EventSource } from "eventsource";

const headers = { Authorization: `Bearer ${process.env.CONSIGN_TOKEN}` };
const source = new EventSource(process.argv[2], { fetch: (url, init) => fetch(url, { ...init, headers: { ...init.headers, ...headers } }) });
source.addEventListener("open", () => console.log("open"));
source.addEventListener("message", ({ data }) => console.log(JSON.parse(data).body));
source.addEventListener("missed", ({ data }) => console.log(`missed: ${JSON.parse(data).cause}`));
