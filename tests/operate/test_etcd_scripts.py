"""etcd as it is found on real machines: too old, behind a proxy, or named by a loopback address."""

import os
import re
import socket
import subprocess
from contextlib import closing, suppress

import pytest

from elastic_gpt.errors import UserError
from elastic_gpt.rendezvous.client import Client, EtcdError, _explain
from elastic_gpt.rendezvous.options import Options
from elastic_gpt.rendezvous.registry import Registry
from elastic_gpt.testbed.etcd import Etcd
from tests.operate.commands import DEPLOY, ROOT, free_port_and_the_next, need
from tests.training_fixtures import free_port

INSTALL = ROOT / "scripts" / "install-etcd.sh"


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a shell script first on PATH."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def write(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
        return folder / name

    return write


def options(endpoint):
    return Options.parse(endpoint, "job", 1, 1, {"lease": 60})


def read_a_key(endpoint):
    with closing(Client(options(endpoint))) as client:
        return client.call("/kv/range", key="YQ==")


@pytest.mark.parametrize(
    ("version", "taken"), [("3.3.25", False), ("2.3.8", False), ("3.4.0", True), ("3.10.1", True)]
)
def test_the_installer_takes_no_etcd_before_3_4(program, commands, tmp_path, version, taken):
    program("etcd", f"echo 'etcd Version: {version}'")
    for downloader in ("apt-get", "curl"):
        program(downloader, "exit 1")
    said = commands.run("sh", INSTALL, tmp_path / "target", code=0 if taken else 1)
    assert (tmp_path / "target" / "etcd").exists() == taken
    assert version in said and ("3.4 or later" in said) != taken


def test_an_old_etcd_is_refused_by_its_version(program, commands, tmp_path):
    program("etcd", "echo 'etcd Version: 3.3.25'")
    said = commands.run(DEPLOY / "etcd" / "serve.sh", "127.0.0.1", tmp_path / "data", code=2)
    assert "3.3.25" in said and "3.4 or later" in said and "serves only" not in said
    with pytest.raises(UserError, match=r"etcd 3\.3, .* 3\.4 or later"):
        Etcd(tmp_path)


def test_a_proxy_in_etcds_environment(network, etcd_installed, commands, tmp_path, monkeypatch):
    """On an address other than loopback, etcd's gateway would call etcd through the proxy."""
    for name in ("no_proxy", "NO_PROXY", "HTTPS_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("PATH", os.path.dirname(need("etcd")), prepend=os.pathsep)
    endpoint = f"{network.address}:{free_port_and_the_next()}"
    served = commands.start(DEPLOY / "etcd" / "serve.sh", endpoint, tmp_path / "served")
    commands.wait_for(lambda: "serving" in served.output(), "etcd")
    assert "header" in read_a_key(endpoint)

    with Etcd(tmp_path / "ours", network.address) as etcd:
        assert "header" in read_a_key(etcd.endpoint)
    by_hand = commands.start(*etcd._command())
    commands.wait_for(lambda: "serving" in by_hand.output(), "etcd")
    with pytest.raises(EtcdError, match=r"connection refused\"\); .* without https_proxy"):
        read_a_key(etcd.endpoint)


def test_what_etcd_says_is_passed_on_whole():
    said = r'{"code":2, "message":"no \"such\" thing \u003cat\u003e all"}'
    assert str(_explain(options("host").endpoints[0], said)).endswith('no "such" thing <at> all')


@pytest.mark.parametrize(
    ("nodes", "addresses", "expected"),
    [
        ("one two", {"one": "127.0.1.1", "two": "10.0.0.2"}, "10.0.0.9"),  # Debian's /etc/hosts
        ("one two", {"one": "127.0.1.1 10.0.0.1", "two": "10.0.0.2"}, "10.0.0.1"),
        ("one", {"one": "127.0.1.1"}, "127.0.0.1"),
        ("one two", {"one": "127.0.1.1", "two": ""}, None),
    ],
)
def test_slurms_etcd_gets_an_address_that_others_reach(
    program, tmp_path, nodes, addresses, expected
):
    cases = "".join(f"{name}) found='{found}' ;; " for name, found in addresses.items())
    program("getent", f'case $2 in {cases}esac; for a in $found; do echo "$a STREAM"; done')
    listing = f"printf '%s\\n' {nodes}"
    program("scontrol", f'if [ "$2" = node ]; then echo "NodeAddr=$3 x"; else {listing}; fi')
    program("ip", 'test "$4" = 10.0.0.2 && echo "10.0.0.2 dev eth0 src 10.0.0.9 uid 0"')
    program("etcd", "echo 'etcd Version: 3.5.0'")
    program("srun", 'echo "$@"')
    job = {"JOB_ID": "1", "JOB_NODELIST": "x", "JOB_NUM_NODES": str(len(addresses))}
    variables = {f"SLURM_{name}": value for name, value in job.items()}
    variables |= {"SLURMD_NODENAME": "one", "ELASTIC_GPT_REPOSITORY": str(ROOT)}
    done = subprocess.run(
        ["bash", DEPLOY / "slurm" / "train.sbatch"],
        env=os.environ | variables,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    if expected:
        assert f"--etcd {expected}:20002 " in done.stdout, done.stderr
    else:
        assert done.returncode == 2 and "ELASTIC_GPT_ETCD" in done.stderr


def test_slurms_etcd_serves_only_the_jobs_nodes(program, commands, etcd_installed, tmp_path):
    """srun is a stand-in, and so is the trainer, which shows what it was given and then waits."""
    need("openssl")
    program("scontrol", "echo NodeAddr=localhost")
    program("srun", 'while [ "$1" != bash ]; do shift; done; exec "$@"')
    program("elastic-gpt", 'echo "node $$ got $*"; exec cat over')
    os.mkfifo(tmp_path / "over")
    (scratch := tmp_path / "tmp").mkdir()
    port = next(p for p in range(20000, 32000, 2) if is_free(p) and is_free(p + 1))
    job = {"JOB_ID": str((port - 20000) // 2), "JOB_NODELIST": "x", "JOB_NUM_NODES": "1"}
    commands.env |= {f"SLURM_{name}": value for name, value in job.items()}
    commands.env |= {"SLURMD_NODENAME": "one", "ELASTIC_GPT_REPOSITORY": str(ROOT)}
    commands.env |= {"TMPDIR": str(scratch)}
    script = commands.start("bash", DEPLOY / "slurm" / "train.sbatch", "--out", "a b")
    commands.wait_for(lambda: "--out a b" in script.output(), "the node")
    given = dict(re.findall(r"--etcd-option=(\w+)=(\S+)", script.output()))

    def read(patience_s=0, **conf):
        parsed = Options.parse(f"127.0.0.1:{port}", "job", 1, 1, conf | {"lease": 60})
        with closing(Client(parsed)) as client:
            return Registry(client, "/", "node", 60).first_read(patience_s)

    assert read(240, **given) == {}
    for conf in ({}, {"cacert": given.get("cacert")}):
        with pytest.raises(UserError, match="cacert, cert and key"):
            read(**conf)
    with socket.create_connection(("127.0.0.1", port + 1)) as peer, suppress(ConnectionError):
        peer.sendall(b"GET /members HTTP/1.0\r\n\r\n")
        assert b"peerURLs" not in peer.makefile("rb").read()

    assert os.stat(given["cert"]).st_mode & 0o077 == 0
    assert [path.stat().st_mode & 0o077 for path in scratch.iterdir()] == [0]
    key = next(scratch.rglob("client-key.pem")).read_text().splitlines()[1]
    assert key not in str([p.as_dict(["cmdline", "environ"]) for p in commands.alive()])
    (tmp_path / "over").write_text("")
    assert script.wait(60) == 0 and key not in script.output()
    assert list(scratch.iterdir()) == []


def is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False
