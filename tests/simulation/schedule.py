"""One seeded schedule: faults strike a job at random, all is mended, and the run must finish.

python -m tests.simulation.schedule SEED    prints what happened in it
"""

import contextlib
import dataclasses
import sys
from functools import partial

from elastic_gpt.errors import Error
from elastic_gpt.options import Options
from elastic_gpt.report.status import read_status
from elastic_gpt.run import generations
from elastic_gpt.run.folder import Run
from elastic_gpt.run.rollback import roll_back
from tests.simulation.cluster import Cluster, Machine, simulating
from tests.simulation.ledger import OUT, Violation
from tests.simulation.scheduler import Process, Scheduler
from tests.simulation.stores import Memory
from tests.simulation.training import LINE

STEPS = 20
TROUBLE_S, PATIENCE_S = 45, 600
FAULTS = {
    "isolate": 5,
    "partition": 3,
    "lose_etcd": 1,
    "break_storage": 5,
    "freeze": 3,
    "kill": 4,
    "terminate": 3,
    "end_all": 2,
    "end_all_in_an_outage": 2,
    "roll_back": 2,
    "flip": 1,
    "damage": 1,
    "stop": 0.5,
    "rival": 1,
    "replace_run": 0.5,
}


class Schedule:
    def __init__(self, seed):
        self.scheduler = scheduler = Scheduler(seed)
        self.rng = rng = scheduler.rng
        self.job, self.config = (
            "job",
            Options(
                steps=STEPS,
                global_batch=1,
                log_every=STEPS,
                eval_every=8,
                snapshot_every=rng.choice([4, 7, "5m"]),
                keep_snapshots=rng.choice([1, 3]),
                keep_every=6,
                keep_older=rng.choice([0, 6]),
                storage_timeout=rng.choice([10, 60]),
            ),
        )
        nodes = rng.choice([2, 2, 3, 3, 4])
        generations.REMOTE_HEARTBEAT_INTERVAL_S = rng.choice([2.0, 8.0])
        self.cluster = Cluster(
            scheduler,
            self.config,
            nodes,
            min_nodes=rng.choice([1, 1, 1, 2]),
            max_nodes=rng.choice([nodes, nodes, max(2, nodes - 1)]),
            has_conditional_writes=rng.random() < 0.85,
            load_s=rng.choice([0.1, 0.1, 0.1, 2, 25]),
        )
        self.ledger, self._mends, self._users = self.cluster.ledger, [], []

    def play(self):
        cluster, rng = self.cluster, self.rng
        for machine in cluster.machines:
            cluster.start(machine, self.job, self.config)
        names = rng.choices([*FAULTS], [*FAULTS.values()], k=rng.randint(2, 7))
        at = rng.uniform(2, 15)
        for name in names:  # often in bursts, since that is where the holes are
            self.scheduler.at(min(at, TROUBLE_S), partial(self._strike, name))
            at += rng.choice([rng.uniform(0, 0.2), rng.uniform(0, 4), rng.uniform(0, 15)])
        self.scheduler.run(TROUBLE_S + 40, lambda: False)
        while self._mends:
            self._mends[0]()
        self.scheduler.run(PATIENCE_S, lambda: not any(user.is_alive for user in self._users))
        self._finish()

    def _finish(self):
        """As a user would: by running the same command again, on every machine that has stopped."""
        cluster, ledger = self.cluster, self.ledger
        cluster.flips.clear()
        for process in cluster.live():
            if process.job != self.job and cluster.min_nodes > 1:
                cluster.terminate(process)
        for _ in range(8):
            self.scheduler.run(PATIENCE_S / 8, lambda: not cluster.live())
            if self._is_finished() or self._has_no_snapshot_left():
                break
            for machine in cluster.machines:
                self._return(machine)
        else:
            raise Violation(f"the run has not finished {PATIENCE_S} s after the last fault")
        saved = ledger.in_run()
        if not (ledger.may_be_corrupt or all(held.is_sound for held in saved)):
            raise Violation("the run has a snapshot with the wrong weights")
        every = self.config.keep_every
        if lost := ledger.milestones - {0} - {held.step // every for held in saved}:
            raise Violation(f"the snapshot for step {min(lost) * every} was not kept")

    def _is_finished(self):
        status = Run(OUT).read_description() and read_status(Run(OUT))
        return status and (status.state, status.snapshot_step) == ("finished", STEPS)

    def _has_no_snapshot_left(self):
        """After damage. The job has then rightly refused to start again."""
        is_refused = any("none of the snapshots" in line for line in self.cluster.log)
        return is_refused and not any(h.line == self.ledger.line for h in self.ledger.in_run())

    def _strike(self, name):
        machine = self.rng.choice(self.cluster.machines)
        self.cluster.say(f"FAULT {name} {machine.name}")
        getattr(self, name)(machine)
        self.cluster.stir()

    def _later(self, what, mend, longest_s=40):
        def once():
            if once in self._mends:
                self._mends.remove(once)
                self.cluster.say(f"MEND {what}")
                mend()
                self.cluster.stir()

        self._mends.append(once)
        self.scheduler.at(self.rng.uniform(0.5, self.rng.choice([8, longest_s])), once)

    def _spoil(self, machines, **changes):
        """Each change is mended at a time of its own."""
        for name, value in changes.items():
            sound = getattr(Machine("", self.cluster), name)
            for machine in machines:
                setattr(machine, name, value)
            what = f"{name} of {''.join(machine.name for machine in machines)}"
            self.cluster.say(f"the {what} is {value}")
            self._later(what, lambda n=name, s=sound: [setattr(m, n, s) for m in machines])

    def _some(self, machine):
        return [m for m in self.cluster.machines if m is machine or self.rng.random() < 0.4]

    def _return(self, machine):
        if not machine.process.is_alive:
            self.cluster.start(machine, self.job, self.config)

    def _as_user(self, command):
        user = Process("user", self.rng)
        user.machine = Machine("user", self.cluster)
        self._users.append(user)

        def run():
            try:
                command()
            except Error as error:
                self.cluster.say(f"error: {error}")
            user.is_alive = False

        self.scheduler.spawn(user, run)

    def isolate(self, machine):
        self._spoil([machine], side=self.rng.random(), storage="cut", reaches_etcd=False)

    def partition(self, machine):
        self._spoil(self._some(machine), side=self.rng.random())

    def lose_etcd(self, machine):
        self._spoil(self._some(machine), reaches_etcd=False)

    def break_storage(self, machine):
        self._spoil(self._some(machine), storage=self.rng.choice(["cut", "slow", "failing"]))

    def freeze(self, machine, longest_s=40):
        process = machine.process
        process.is_frozen = True
        process.last_sure_at = process.last_sure_at or self.scheduler.now
        self._later(f"{process.name} thaws", partial(self.scheduler.thaw, process), longest_s)

    def kill(self, machine):
        self.cluster.kill(machine.process)
        self._later(f"{machine.name} returns", partial(self._return, machine), 90)

    def terminate(self, machine):
        self.cluster.terminate(machine.process)
        self._later(f"{machine.name} returns", partial(self._return, machine), 90)

    def end_all(self, machine):
        for each in self.cluster.machines:
            self.rng.choice([self.terminate, self.terminate, self.kill])(each)

    def end_all_in_an_outage(self, machine):
        """The nodes' own disks are then far ahead of the run's snapshots."""
        machines = self.cluster.machines
        for each in machines:
            each.storage = "cut"

        def end():
            self.end_all(machine)
            self._spoil(machines, storage="cut")

        self._later("the outage ends the job", end, 20)

    def flip(self, machine):
        change = self.rng.choice([float("nan"), 0.5])
        self.ledger.may_be_corrupt |= change == 0.5
        self.cluster.flips[machine.process] = change

    def damage(self, machine):
        bucket = self.cluster.bucket
        if keys := [key for key in self.ledger.stored if key[0] is bucket]:
            bucket.files[f"{keys[-1][1]}/optimizer-00000.safetensors"] += b"!"
            self.ledger.note_damage(keys[-1])

    def stop(self, machine):
        run, self.cluster.was_stopped = Run(OUT), True
        if number := run.generations.latest_number():
            run.generations[number].request("stop")

    def roll_back(self, machine):
        """One node sleeps through it, and the others have gone."""
        if any(user.is_alive for user in self._users) or not (saved := self.ledger.in_run()):
            return
        self.freeze(machine, 90)
        for other in self.cluster.machines:
            if other is not machine:
                self.rng.choice([self.terminate, self.kill])(other)
        step, line = self.rng.choice(saved).step, len(self._users) + 1

        def command():
            self.scheduler.wait(self.rng.uniform(0, 10))
            try:
                roll_back(Run(OUT), step, line * LINE)
            except generations.Replaced:
                self.ledger.may_go_back = True  # half a rollback has begun an era
                raise
            self.cluster.say(f"rolled back to {step}")

        self._as_user(command)

    def rival(self, machine):
        """The same command under another id."""
        self.cluster.kill(machine.process)
        self.cluster.start(machine, f"rival {self.scheduler.now}", self.config)

    def replace_run(self, machine):
        if any(user.is_alive for user in self._users) or not self.ledger.in_run():
            return
        self.job = f"job {self.scheduler.now}"
        self.config = dataclasses.replace(self.config, seed=self.config.seed + 1)
        self.ledger.note_new_run(self.config.seed)
        Memory.delete(self.cluster.bucket, "bucket/run")
        for process in self.cluster.live():  # one that has yet to start would begin a run anew
            if process.machine is machine or not process.held:
                self.cluster.kill(process)
        self._return(machine)


def play(seed):
    """Inside `simulating`. Returns what went wrong, if anything, and the log."""
    interval_s, schedule = generations.REMOTE_HEARTBEAT_INTERVAL_S, Schedule(seed)
    with contextlib.closing(schedule.scheduler):
        try:
            schedule.play()
        except AssertionError as violation:
            return str(violation), list(schedule.cluster.log)
        finally:
            generations.REMOTE_HEARTBEAT_INTERVAL_S = interval_s
        return None, list(schedule.cluster.log)


if __name__ == "__main__":
    with simulating():
        violation, log = play(int(sys.argv[1]))
    print(*log, violation or "all held", sep="\n")
