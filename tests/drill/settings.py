"""The one config file that the gateways share, and the names and secrets in it."""

from .messages import CONFIRM_TIMEOUT
from .network import ADDRESSES, AMQP_PORT, API_PORT, BROKERS, GATEWAYS

WORK, ROUTED, TRACKED = QUEUES = ("work", "routed", "tracked")
# It is made through the API, and so is `TRACKED`.
ORDERED = "ordered"
# The queues of each gateway's pull probes. The ordered ones are made like `ORDERED`.
PROBE_QUEUES = {gateway: f"probe-{gateway}" for gateway in GATEWAYS}
ORDERED_PROBE_QUEUES = {gateway: f"probe-ordered-{gateway}" for gateway in GATEWAYS}
EXCHANGE = "events"
BOUND_KEY = "bound"
# Requests go to the first, and broadcasts to the second.
CALLED, BROADCAST = "called", "news"
# The first has a `push`, the second these limits, and the third gets a schedule's message every second.
PUSHED, LIMITED, TICKS = "pushed", "limited", "ticks"
MAX_RATE, MAX_IN_FLIGHT = 10, 4
ENDPOINT_HOST, ENDPOINT_PORT = "10.77.1.1", 8471
# It has no binding until the load has ended.
UNBOUND_KEY = "unbound"
# The queues that the drill changes through the API, and that the message load does not use, start with this.
CHANGED_PREFIX = "changed-"
MAX_DELIVERIES = 1000
TRACK = "10s"

CLIENT = "client"
CLIENT_SECRET = "drill-client-0123456789abcdef0123456789abcdef"
OPERATOR_SECRET = "drill-operator-0123456789abcdef0123456789abcdef"
MIN_FREE = 64 << 20


def url(gateway: str) -> str:
    return f"http://{ADDRESSES[gateway]}:{API_PORT}"


CONFIG = f"""
[cluster]
secret = "drill-cluster-0123456789abcdef0123456789abcdef"
peers = {[url(gateway) for gateway in GATEWAYS]}

[[tokens]]
name = "{CLIENT}"
secrets = ["{CLIENT_SECRET}"]
grants = [
  {{ queue = "*", allow = ["publish", "consume"] }},
  {{ queue = "*.dlq", allow = ["consume"] }},
  {{ exchange = "{EXCHANGE}", allow = ["publish"] }},
  {{ exchange = "{BROADCAST}", allow = ["bind"] }},
]

[[tokens]]
name = "operator"
secrets = ["{OPERATOR_SECRET}"]
admin = true

[[endpoints]]
name = "drill"
url = "http://{ENDPOINT_HOST}:{ENDPOINT_PORT}/"
secrets = ["whsec_ZHJpbGwtZW5kcG9pbnQtMDEyMzQ1Njc4OQ=="]
timeout = "2s"

[journal]
min_free = "{MIN_FREE >> 20}MiB"
retention = "1m"

[publish]
backoff = {{ initial = "200ms", multiplier = 2, max = "2s" }}
key_window = "5m"

[brokers.default]
urls = {[f"amqp://guest:guest@{ADDRESSES[broker]}:{AMQP_PORT}/%2f" for broker in BROKERS]}

[queue_defaults]
max_deliveries = {MAX_DELIVERIES}

[[queues]]
name = "{WORK}"

[[queues]]
name = "{ROUTED}"

[[exchanges]]
name = "{EXCHANGE}"
type = "direct"

[[queues]]
name = "{CALLED}"

[[queues]]
name = "{PUSHED}"
push.endpoint = "drill"
backoff = {{ initial = "200ms", max = "200ms" }}

[[queues]]
name = "{TICKS}"

[[exchanges]]
name = "{BROADCAST}"
broadcast = true

[[bindings]]
exchange = "{EXCHANGE}"
queue = "{ROUTED}"
routing_key = "{BOUND_KEY}"
""" + "".join(f'\n[[queues]]\nname = "{queue}"\n' for queue in PROBE_QUEUES.values())

# An SQS send cannot name a timeout, and the default outlasts the clients' patience. They would never be told `pending`.
CONFIG += f"""
[limits]
timeout = "{CONFIRM_TIMEOUT}s"
"""
