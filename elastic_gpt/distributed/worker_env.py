"""What torchrun's variables tell a worker."""

import hashlib
import os
import secrets
import signal
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from elastic_gpt.machine import machine_name
from elastic_gpt.run.takeover import LONE_JOB

# Each of these makes a worker leave between two steps.
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1)

# The file that a worker writes once it has found nothing wrong with its options or its storage.
VETTED_FILE_VARIABLE = "ELASTIC_GPT_VETTED_FILE"
# What `drill` asks of a script.
DRILL_VARIABLE = "ELASTIC_GPT_DRILL"


@dataclass(frozen=True)
class WorkerEnv:
    job: str  # the same on all workers of a job, and across its restarts
    node: str
    rank: int = 0  # in torchrun's round. A worker's rank in its group is another matter
    size: int = 1
    node_rank: int = 0
    nodes: int = 1
    local_rank: int = 0
    node_size: int = 1
    master_address: str | None = None  # None without a launcher
    agent_pid: int | None = None
    restarts_left: int = 0
    agent_folder: Path | None = None  # it outlasts restarts, and the next torchrun has another

    @classmethod
    def alone(cls) -> "WorkerEnv":
        return cls(f"{LONE_JOB}{secrets.token_hex(4)}", f"{machine_name()}-{os.getpid()}")

    @classmethod
    def from_environment(cls) -> "WorkerEnv":
        env = os.environ
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= env.keys():
            return cls.alone()
        job = env.get("TORCHELASTIC_RUN_ID", "none")
        if job == "none":  # torchrun's default, which unrelated jobs would share
            job = f"{socket.gethostname()}:{env['MASTER_PORT']}"
        rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
        if "TORCHELASTIC_RUN_ID" not in env:  # as under srun: each worker is a node of its own
            node = f"{machine_name()}-{os.getpid()}"
            return cls(job, node, rank, size, rank, size, master_address=env["MASTER_ADDR"])
        return cls(
            job=job,
            node=f"{machine_name()}-{os.getppid()}",
            rank=rank,
            size=size,
            node_rank=int(env["GROUP_RANK"]),
            nodes=int(env["GROUP_WORLD_SIZE"]),
            local_rank=int(env["LOCAL_RANK"]),
            node_size=int(env["LOCAL_WORLD_SIZE"]),
            master_address=env["MASTER_ADDR"],
            agent_pid=os.getppid(),
            restarts_left=int(env["TORCHELASTIC_MAX_RESTARTS"])
            - int(env["TORCHELASTIC_RESTART_COUNT"]),
            agent_folder=_log_folder(Path(env.get("TORCHELASTIC_ERROR_FILE", ""))),
        )

    @property
    def gpu_index(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0)) if self.master_address else 0

    def agent_is_gone(self) -> bool:
        return self.agent_pid is not None and os.getppid() != self.agent_pid

    def note_on(self, url: str) -> Path | None:
        """A file that this worker shares with those that restarts put in its place."""
        name = hashlib.sha256(os.fsencode(url)).hexdigest()[:16]
        return self.agent_folder and self.agent_folder / f"run-{name}-{self.local_rank}"


def _log_folder(error_file: Path) -> Path | None:
    """torchrun empties an attempt's folder for the next start, but not the one above it."""
    return error_file.parents[2] if error_file.match("*/attempt_*/*/error.json") else None


def process_start_time() -> float:
    started = psutil.Process().create_time()
    if sys.platform == "linux":  # where psutil counts from a boot time that is cut to whole seconds
        started += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    return started
