import os
import signal

import pytest
from hypothesis import settings

pytest_plugins = ["tests.testbed_fixtures", "tests.training_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# A script's background job starts with SIGINT ignored, and would hand that on to every child.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Tests leave nothing in the user's folders, unless they are told to use a cache."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ.setdefault("ELASTIC_GPT_CACHE", str(tmp_path_factory.mktemp("cache")))
