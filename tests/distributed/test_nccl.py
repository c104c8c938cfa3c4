"""Our NCCL code on torch's real process groups, over a stand-in for CUDA's and NCCL's libraries.

These need a CUDA build of torch and no GPU. `make newest-torch` runs them.
"""

import mmap
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from elastic_gpt.distributed import nccl

pytestmark = pytest.mark.skipif(
    not dist.is_nccl_available() or torch.cuda.is_available(),
    reason="needs a CUDA build of torch, and no GPU",
)
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    library = tmp_path_factory.mktemp("stand-in") / "libcuda.so.1"
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    subprocess.run(["c++", *flags, "-o", library, HERE / "stand_in.cpp"], check=True)
    return library


@pytest.mark.parametrize(
    ("story", "aborts"),
    [
        ("a_peer_dies_while_training", 1),
        ("a_peer_never_connects", 1),
        ("a_peer_is_lost_while_connecting", 1),
        ("an_abort_hangs", 1),
        ("a_shard_dies", 0),
    ],
)
def test_it_connects_on_its_own_gpu_and_outlives_a_peer(stand_in, story, aborts):
    command = [sys.executable, "-W", "ignore", "-m", "tests.distributed.on_stand_in", story]
    env = os.environ | {"LD_PRELOAD": str(stand_in), "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, cwd=HERE.parents[1], env=env, **pipes) as worker:
        try:
            assert worker.stdout.readline() == "NCCL connects on GPU 2\n"
            rest = worker.communicate("it is connecting\n", timeout=120)[0]
        finally:
            worker.kill()
    assert (worker.returncode, rest) == (0, "NCCL aborts on GPU 2\n" * aborts)


@pytest.mark.skipif(torch.__version__ < "2.15", reason="its errors have a class of their own")
def test_torch_still_words_its_failures_as_we_expect():
    with (
        open(Path(torch.__file__).parent / "lib/libtorch_cuda.so", "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library,
    ):
        assert [words for words in nccl.FAILURES if library.find(words.encode()) < 0] == []
