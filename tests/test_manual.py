"""The README's commands, run as they are written, and the links between the pages."""

import os
import re
import sys
from pathlib import Path

import psutil
import pytest

from elastic_gpt.report.timeline import TimelineReader
from elastic_gpt.run.folder import Run
from elastic_gpt.testbed.etcd import Etcd
from tests.jobs import status
from tests.operate.commands import DEPLOY, ROOT, free_port_and_the_next
from tests.training_fixtures import write_stories

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *DEPLOY.rglob("*.md")]
BLOCKS = [
    block.splitlines()
    for block in re.findall(r"^```sh\n(.*?)```", PAGES[0].read_text(), re.DOTALL | re.MULTILINE)
]
MAKE, ONE_NODE, TWO_NODES, AFTERWARDS = BLOCKS


@pytest.fixture
def shell(commands, tmp_path):
    write_stories(tmp_path / "stories.txt", count=1000)
    (tmp_path / "deploy").symlink_to(DEPLOY)
    commands.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    commands.env["CUDA_VISIBLE_DEVICES"] = ""
    return commands


def test_the_make_targets_exist(commands):
    for line in MAKE:
        commands.run(*line.partition("#")[0].split(), "--dry-run", "-C", ROOT)


def test_one_node(shell, tmp_path):
    for line in ONE_NODE + AFTERWARDS:
        shell.run("sh", "-c", line)
    final = status(tmp_path / "runs" / "one")
    assert (final.state, final.step, final.world_size) == ("finished", 50, 2)
    assert (tmp_path / "my-model" / "model.safetensors").exists()


@pytest.mark.usefixtures("etcd_installed")
@pytest.mark.parametrize("line", TWO_NODES[1:], ids=lambda line: line.split()[2])
def test_two_nodes_lose_the_leader(shell, tmp_path, line):
    if "etcd3" not in line and not Etcd(tmp_path).serves_v2:
        pytest.skip("this etcd has no v2 API")
    out = tmp_path / "runs" / "two"
    shell.run("sh", "-c", ONE_NODE[0])
    shell.env["ETCD"] = f"127.0.0.1:{free_port_and_the_next()}"
    etcd = shell.start("sh", "-c", TWO_NODES[0])
    shell.wait_for(lambda: "ready to serve client" in etcd.output(), "etcd")
    nodes = [shell.start("sh", "-c", f"exec {line}") for _ in range(2)]
    both = shell.wait_for_steps(out, world=2)

    (worker,) = [process for process in shell.alive() if process.environ().get("RANK") == "0"]
    (survivor,) = [node for node in nodes if node.pid != worker.ppid()]
    for process in (psutil.Process(worker.ppid()), worker):
        process.kill()
    shell.wait_for_steps(out, world=1, after=both.number)
    shell.run("elastic-gpt", "stop", out)
    assert survivor.wait(120) == 0, survivor.output()
    assert {r.steps_lost for r in TimelineReader(Run(str(out))).read().restarts()} == {0}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
