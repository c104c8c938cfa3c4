import pytest

from tests.rendezvous.jobs import Job


@pytest.fixture
def job(tmp_path):
    with Job(tmp_path) as job:
        yield job
