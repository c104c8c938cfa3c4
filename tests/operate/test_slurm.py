"""deploy/slurm under a real Slurm: a controller and two nodes, each on a test host."""

import os
import re
import socket
import sys
import tempfile
from pathlib import Path

import pytest

from elastic_gpt.cli import main
from elastic_gpt.report.timeline import TimelineReader
from elastic_gpt.run.folder import Run
from tests.jobs import status
from tests.operate.commands import DEPLOY, ROOT, need, training

# A requeued job waits for cred_expire seconds, 120 by default.
CONFIGURATION = """
ClusterName=test
SlurmctldHost={hostname}({controller})
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=20
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
KillWait=120
ReturnToService=2
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=one NodeHostname=one NodeAddr={one} CPUs=1
NodeName=two NodeHostname=two NodeAddr={two} CPUs=1
PartitionName=usual Nodes=ALL PriorityTier=1 Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


@pytest.fixture
def slurm(network, commands):
    """Runs one of Slurm's commands on the controller."""
    need("munged", "slurmctld", "slurmd", "sbatch", "etcd")
    hosts = {name: network.add_host() for name in ("controller", "one", "two")}
    with tempfile.TemporaryDirectory(prefix="slurm-") as short:  # the paths of sockets must be
        folder = Path(short)
        addresses = {name: host.address for name, host in hosts.items()}
        hostname = socket.gethostname().partition(".")[0]
        text = CONFIGURATION.format(folder=folder, hostname=hostname, **addresses)
        (folder / "slurm.conf").write_text(text)
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # v2's needs systemd
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        commands.env |= {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "ELASTIC_GPT_REPOSITORY": str(ROOT),
        }
        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        places = [f"--{flag}={folder / name}" for flag, name in files.items()]
        commands.start(need("munged"), "--foreground", "--force", *places)
        commands.wait_for((folder / "munge").exists, "munged")
        commands.start(need("slurmctld"), "-D", host=hosts["controller"])
        for name in ("one", "two"):
            commands.start(need("slurmd"), "-D", "-N", name, host=hosts[name])

        def run(*words):
            return commands.run(*words, host=hosts["controller"]).strip()

        yield run
        commands.close()  # before their folder goes


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_time_limit_and_preemption_lose_no_step(story_data, tmp_path, slurm, commands, capsys):
    out, script = tmp_path / "run", DEPLOY / "slurm" / "train.sbatch"
    job = slurm("sbatch", "--parsable", script, *training(story_data, out, steps=10**7))
    commands.logs.append(tmp_path / f"slurm-{job}.out")

    def shown(field):
        return re.search(rf"\b{field}=(\S+)", slurm("scontrol", "show", "job", job))[1]

    def resumes_after(generation):
        commands.wait_for(generation.end, "the generation to end")
        commands.wait_for(lambda: shown("JobState") == "PENDING", "the job to be requeued")
        assert generation.end()["outcome"] == "signalled"
        assert status(out).snapshot_step == generation.end()["step"]
        slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
        return commands.wait_for_steps(out, world=2, after=generation.number)

    first = commands.wait_for_steps(out, world=2)
    etcd = re.search(r"--rdzv-endpoint=(\S+)", commands.logs[-1].read_text())[1]
    stranger = ["launch", "--dry-run", f"--etcd={etcd}", *training(story_data, tmp_path / "other")]
    assert main(stranger) == 2 and "cacert, cert and key" in capsys.readouterr().err
    minutes_run = int(shown("RunTime").split(":")[1])
    slurm("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes_run + 3}")
    second = resumes_after(first)
    assert "near the time limit; requeueing" in (tmp_path / f"slurm-{job}.out").read_text()

    slurm("sbatch", "--partition=urgent", "--nodes=2", "--wrap=true")
    resumes_after(second)

    assert main(["stop", str(out)]) == 0
    commands.wait_for(lambda: shown("JobState") == "COMPLETED", "the job to complete")
    assert shown("Restarts") == "2"
    restarts = list(TimelineReader(Run(str(out))).read().restarts())
    assert len(restarts) >= 2 and not any(restart.steps_lost for restart in restarts)
