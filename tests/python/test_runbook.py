"""The runbook has an entry for each alert."""

import re

import yaml

from support import DEPLOY, ROOT

RUNBOOK = (ROOT / "docs/runbook.md").read_text()


def prometheus_alerts():
    groups = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"]
    return {rule["alert"] for group in groups for rule in group["rules"] if "alert" in rule}


def gateway_alerts():
    """The monitor raises them all. Each is named by a literal there, or after a state."""
    source = (ROOT / "src/monitor/alerts.rs").read_text().partition("#[cfg(test)]")[0]
    units = {"bytes", "keys", "letter", "letters"}
    states = {state.lower() for state in re.findall(r"\bState::(\w+)", source)}
    return set(re.findall(r'"([a-z][a-z-]*)"', source)) - units | states


def test_each_alert_has_an_entry():
    entries = re.findall(r"^### (.*)\n\n([^#])?", RUNBOOK, re.M)
    assert [heading for heading, text in entries if not text] == []
    named = {name for heading, _ in entries for name in re.findall("`(.+?)`", heading)}
    assert prometheus_alerts() - named == set()
    assert gateway_alerts() == {name for name in named if not name.startswith("Consign")}


def test_links_between_entries_lead_somewhere():
    headings = re.findall(r"^#+ (.*)", RUNBOOK, re.M)
    anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
    assert set(re.findall(r"\]\(#(.+?)\)", RUNBOOK)) <= anchors
