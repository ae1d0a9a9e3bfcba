"""The alert rules and the dashboard ask only for what a real scrape has."""

import json
import re
from collections import defaultdict

import pytest
import yaml

from support import DEPLOY, ROOT, run, serving, three_free_ports, wait_for

DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
PANEL_QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
VARIABLE_QUERIES = [variable["query"] for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"]
SCALED_OBJECT = re.search(r"^apiVersion: keda\.sh[^`]*", (ROOT / "docs/deploying.md").read_text(), re.M)[0]
KEDA_QUERIES = [trigger["metadata"]["query"] for trigger in yaml.safe_load(SCALED_OBJECT)["spec"]["triggers"]]
RULES = [
    rule
    for group in yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
    for rule in group["rules"]
]
SERIES = re.compile(r"\b(consign_\w+)(?:\{([^}]*)\})?")
LABEL = re.compile(r'(\w+)\s*(?:=|!=|=~|!~)\s*"')


@pytest.fixture(scope="module")
def scrape(broker_url, tmp_path_factory):
    """Of a replica, whose one peer is away."""
    cluster = {"CONSIGN__CLUSTER__SECRET": "a-secret-of-the-cluster"}
    cluster["CONSIGN__CLUSTER__PEERS"] = f"127.0.0.1:{three_free_ports()}"
    endpoint = f'name = "e", url = "http://127.0.0.1:{three_free_ports()}", secrets = "{"A" * 32}"'
    cluster["CONSIGN__ENDPOINTS"] = f"[{{ {endpoint} }}]"

    def with_depths():
        status, text = gateway.request("monitor", "GET", "/metrics")
        assert status == 200, text
        return (
            text
            if all(
                f"\nconsign_{it}{{" in text for it in ("queue_ready_messages", "group_blocked_seconds", "push_failing")
            )
            else None
        )

    with serving(broker_url, tmp_path_factory.mktemp("replica"), **cluster) as gateway:
        assert gateway.request("admin", "PUT", "/v1/queues/measured", '{"ordered": true}')[0] == 201
        assert gateway.request("admin", "PUT", "/v1/queues/pushed", '{"push": {"endpoint": "e"}}')[0] == 201
        gateway.pass_through(b"hello", {})
        return wait_for("the queues to be counted", with_depths)


def test_every_metric_and_label_exists(scrape):
    # Prometheus adds these two.
    scraped = defaultdict(lambda: {"instance", "job"})
    for sample in filter(None, map(SERIES.match, scrape.splitlines())):
        scraped[sample[1]].update(LABEL.findall(sample[2] or ""))

    for query in [rule["expr"] for rule in RULES] + PANEL_QUERIES + KEDA_QUERIES + VARIABLE_QUERIES:
        selectors = SERIES.findall(query)
        assert selectors or 'up{job="consign"}' in query, f"{query} names no metric of the gateway"
        grouping = re.findall(r"\w+", " ".join(re.findall(r"\bby \(([^)]*)\)", query)))
        for name, matchers in selectors:
            if name not in scraped:
                pytest.fail(f"the scrape has no {name}, which is in {query}")
            assert {*LABEL.findall(matchers), *grouping} <= scraped[name], f"{name} lacks a label in {query}"


def test_promtool_accepts_the_scrape(scrape):
    assert scrape.endswith("# EOF\n")
    # promtool reads only the older text format, in which a counter's HELP and TYPE have its suffix.
    for name in re.findall(r"^# TYPE (\w+) counter$", scrape, re.M):
        scrape = re.sub(rf"^(# (?:HELP|TYPE) {name}) ", r"\1_total ", scrape, flags=re.M)
    run("promtool", "check", "metrics", stdin=scrape)


def test_the_dashboard_and_the_keda_example_have_valid_queries(tmp_path):
    queries = [query.replace("$__rate_interval", "5m") for query in PANEL_QUERIES + KEDA_QUERIES]
    rules = [{"record": f"query_{n}", "expr": query} for n, query in enumerate(queries)]
    file = tmp_path / "rules.yml"
    file.write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    run("promtool", "check", "rules", file)


def test_every_alert_is_tested():
    tests = yaml.safe_load((DEPLOY / "prometheus/alerts.test.yml").read_text())["tests"]
    fired = {case["alertname"] for test in tests for case in test["alert_rule_test"] if case.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in RULES}
