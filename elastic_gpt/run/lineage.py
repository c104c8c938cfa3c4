"""The fence: which run and which generations are this worker's own.

A group that regroups in place trains at once and claims its generation in the background. So the
run folder may hold a claim that its members never heard of, made by a leader that died since. Each
claim names its group, and a claim by a group that the state has passed through is no rival's.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from elastic_gpt.errors import UserError
from elastic_gpt.run import rules
from elastic_gpt.run.folder import Run
from elastic_gpt.run.generations import Generation, Record, Replaced
from elastic_gpt.run.rules import Standing

MAX_GROUPS = 64


class Vanished(UserError):
    """The run has been deleted, and another may have taken its place."""


class Lineage:
    def __init__(self, run: Run, note: Path | None = None) -> None:
        """The file `note` passes the run's id on to the worker that a restart puts in this one's
        place, which would otherwise begin a new run where one has been deleted."""
        self.run_id = ""  # tells this run from another that has been at the same URL
        self.era = 0  # of the state
        self.generation = 0  # the latest of that era that is known to be claimed
        self.groups: list[str] = []  # their ids, oldest first
        self._run, self._generations = run, run.generations
        self._note, self._noted_id = note, _noted_by_another_process(note) if note else ""

    def add(self, groups: Iterable[str]) -> None:
        self.groups = list(dict.fromkeys([*self.groups, *groups]))[-MAX_GROUPS:]

    def adopt(self, run_id: str, era: int, generation: int) -> None:
        """Together with a state."""
        if self._note and not self.run_id:
            with suppress(OSError):  # a full disk must not stop the training
                self._note.write_text(f"{os.getpid()} {run_id}")
        self.run_id, self.era, self.generation = run_id, era, generation

    def learn(self, generation: int) -> None:
        self.generation = max(self.generation, generation)

    def claim(self, group: str, record: Record) -> Generation:
        """The group's generation. Any member may claim it, and again after a failure."""
        self.check_run()
        era, number = self.era, self.generation
        owner = self._generations[number].start().get("group")
        while owner != group:
            if group != self.groups[-1]:
                raise Replaced("a later group has formed meanwhile")
            number += 1
            if self._generations.claim(number, record | {"group": group, "era": era}):
                break
            owner = self._generations.owner(number)
            if owner not in (None, group, *self._groups_before(group)):
                raise Replaced(f"another group has claimed generation {number}")
        self.check(number, era)  # its number may have been stepped over while it was being claimed
        if era == self.era:
            self.learn(number)
        return self._generations[number]

    def standing(self, generation: int, era: int) -> Standing:
        self.check_run()
        own = self._generations[generation].start()
        latest, start = self._generations.last_claim(self._generations.latest_number(generation))
        is_ours = start.get("group") in self.groups
        is_finished = not is_ours and (latest.end() or {}).get("outcome") == "finished"
        found = rules.standing(era, self.groups, own, latest.number, start, is_finished)
        if found is not Standing.LATEST:
            self.check_run()  # a run that was deleted meanwhile reads like one that has gone on
        return found

    def check(self, generation: int, era: int, *, may_be_overtaken: bool = False) -> None:
        """Raise unless a state of that generation and era may be written now."""
        found = self.standing(generation, era)
        if found is Standing.OUTDATED:
            raise Replaced(f"the run has ended or changed course since generation {generation}")
        if found is Standing.OVERTAKEN and not may_be_overtaken:
            raise Replaced(f"another group has taken over from generation {generation}")

    def check_run(self) -> None:
        run_id = self.run_id or self._noted_id
        if run_id and run_id != self._run.read_id():
            raise Vanished(
                f"the run that this job was training is no longer at {self._run}: it has been "
                "deleted or moved, or its drive is not mounted"
            )

    def _groups_before(self, group: str) -> list[str]:
        groups = self.groups
        return groups[: groups.index(group)] if group in groups else []


def _noted_by_another_process(note: Path) -> str:
    """A script may itself delete a run that it has trained, and begin another there."""
    with suppress(OSError):
        writer, _, run_id = note.read_text().partition(" ")
        if writer != str(os.getpid()):
            return run_id
    return ""
