import pytest

from tests.rendezvous.agents import Agents
from tests.rendezvous.jobs import Job


@pytest.fixture
def job(tmp_path):
    with Job(tmp_path) as job:
        yield job


@pytest.fixture
def agents(capsys):
    with Agents(capsys) as agents:
        yield agents
