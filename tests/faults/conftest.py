import pytest

from tests.jobs import Job


@pytest.fixture(params=["etcd", "etcd3"])
def backend(request):
    return request.param


@pytest.fixture
def make_job(request, tmp_path, story_data, etcd):
    def make(backend="etcd3", **keywords):
        if backend != "etcd3" and not etcd.serves_v2:
            pytest.skip("this etcd has no v2 API")
        job = Job(tmp_path, story_data, backend, etcd.endpoint, **keywords)
        request.addfinalizer(job.close)
        return job

    return make
