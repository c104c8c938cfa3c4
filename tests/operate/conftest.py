from contextlib import closing

import pytest

from tests.operate.commands import Commands


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ELASTIC_GPT_CACHE", str(tmp_path / "cache"))
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def commands(tmp_path):
    with closing(Commands(tmp_path)) as started:
        yield started
