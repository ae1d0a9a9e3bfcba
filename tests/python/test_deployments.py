"""Each deployment passes its own tool, and its config loads with only the environment and files that it provides."""

import json
import os
import re
import shlex
import tomllib
from pathlib import Path
from secrets import token_hex

import pytest
import yaml

from support import CONSIGN, DEPLOY, run

DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
IMAGE_ENV = dict(re.findall(r"^ENV (\w+)=(\S+)$", DOCKERFILE, re.M))
IMAGE_CONFIG = json.loads(re.search(r"^CMD (.*)$", DOCKERFILE, re.M)[1])[-1]
COMPOSE = ["docker-compose", "--env-file", os.devnull, "--file", DEPLOY / "compose/compose.yaml", "config"]
COMPOSE_SECRETS = {name: token_hex(32) for name in ("RABBITMQ_PASSWORD", "APP_TOKEN", "ADMIN_TOKEN", "MONITOR_TOKEN")}


def check_config(root, config, files, env):
    """`files` are texts by their absolute paths. They, and the paths in them, are moved under `root`."""
    for path, text in files.items():
        moved = Path(f"{root}{path}")
        moved.parent.mkdir(parents=True, exist_ok=True)
        moved.write_text(text.replace('"/', f'"{root}/'))
    run(CONSIGN, "check", "--offline", "--config", f"{root}{config}", env=env)


def holds_journal(folder):
    return Path(IMAGE_ENV["CONSIGN__JOURNAL__DIR"]).is_relative_to(folder)


def test_the_image_serves_nobody_without_tokens():
    assert "allow_anonymous" in run(CONSIGN, "check", "--offline", env=IMAGE_ENV, status=2).stderr


def test_compose(tmp_path):
    services = json.loads(run(*COMPOSE, "--format", "json", env=COMPOSE_SECRETS).stdout)["services"]
    assert {port.get("host_ip") for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    mounts = services["consign"]["volumes"]
    assert any(mount["type"] == "volume" and holds_journal(mount["target"]) for mount in mounts)
    files = {
        f"{mount['target']}/{file.name}": file.read_text()
        for mount in mounts
        if mount["type"] == "bind"
        for file in Path(mount["source"]).glob("*.toml")
    }
    check_config(tmp_path, IMAGE_CONFIG, files, IMAGE_ENV | services["consign"]["environment"])


@pytest.mark.parametrize("name", COMPOSE_SECRETS)
def test_compose_has_no_default_secret(name):
    assert name in run(*COMPOSE, env=COMPOSE_SECRETS | {name: ""}, status=1).stderr


def test_kubernetes(tmp_path):
    built = list(yaml.safe_load_all(run("kustomize", "build", DEPLOY / "kubernetes").stdout))
    objects = {it["kind"]: it for it in built}
    assert objects.keys() == {"ConfigMap", "PodDisruptionBudget", "Service", "StatefulSet"}
    # The Secret that docs/deploying.md has the user create.
    secret = {f"{name}-token": token_hex(32) for name in ("app", "admin", "monitor")}
    secret["cluster-secret"] = token_hex(32)
    secret["broker-urls"] = "amqp://consign:password@rabbitmq:5672/%2f"

    spec = objects["StatefulSet"]["spec"]
    assert spec["podManagementPolicy"] == "Parallel"
    pod = spec["template"]["spec"]
    [container], [claim] = pod["containers"], spec["volumeClaimTemplates"]
    assert "replicas" not in spec
    program, seconds = container["lifecycle"]["preStop"]["exec"]["command"]
    assert program == "sleep" and pod["terminationGracePeriodSeconds"] - int(seconds) >= 50
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert holds_journal(mounts[claim["metadata"]["name"]])
    files = {}
    for volume in pod["volumes"]:
        if "secret" in volume:
            content = {item["path"]: secret[item["key"]] for item in volume["secret"]["items"]}
        else:
            assert volume["configMap"]["name"] == objects["ConfigMap"]["metadata"]["name"]
            content = objects["ConfigMap"]["data"]
        files |= {f"{mounts[volume['name']]}/{name}": text for name, text in content.items()}
    env = {it["name"]: it.get("value") or secret[it["valueFrom"]["secretKeyRef"]["key"]] for it in container["env"]}
    check_config(tmp_path, IMAGE_CONFIG, files, IMAGE_ENV | env)

    name, port = tomllib.loads(files[IMAGE_CONFIG])["cluster"]["dns"].split(":")
    [peers] = [it["spec"] for it in built if (it["kind"], it["metadata"]["name"]) == ("Service", name)]
    assert (peers["clusterIP"], peers["publishNotReadyAddresses"]) == ("None", True)
    assert peers["selector"] == spec["template"]["metadata"]["labels"]
    assert int(port) == container["ports"][0]["containerPort"]


def test_systemd(tmp_path):
    folder = DEPLOY / "systemd"
    text, unit = (folder / "consign.service").read_text(), tmp_path / "consign.service"
    # `verify` wants the program to exist, and only warns of a key or value that it does not know.
    unit.write_text(text.replace("/usr/local/bin/consign", shlex.quote(CONSIGN)))
    assert unit.name not in run("systemd-analyze", "verify", unit).stderr
    run("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)

    files = {f"/etc/consign/{name}-token": token_hex(32) for name in ("app", "admin", "monitor")}
    files["/etc/consign/consign.toml"] = (folder / "consign.toml").read_text()
    env = dict(re.findall(r"^(\w+)=(.*)$", (folder / "environment").read_text(), re.M))
    check_config(tmp_path, re.search(r"^ExecStart=.* --config (\S+)$", text, re.M)[1], files, env)
