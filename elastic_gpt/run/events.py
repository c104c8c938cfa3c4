"""Logs that only grow: the events, as JSON lines, and whatever else a generation records."""

import json
from collections.abc import Iterator

from elastic_gpt.run.generations import Record
from elastic_gpt.storage import Folder


class Log:
    """One file on a disk. Where files cannot grow, a new numbered file for each write."""

    def __init__(self, folder: Folder, stem: str, suffix: str, header: bytes = b"") -> None:
        self._folder = folder
        self._stem, self._suffix = stem, suffix
        self._header = header
        self._writes = 0

    def write(self, data: bytes) -> None:
        if self._folder.local_path:
            header = b"" if self._writes else self._header
            self._folder.append(f"{self._stem}-000000{self._suffix}", header + data)
        else:
            self._folder.publish(
                f"{self._stem}-{self._writes:06}{self._suffix}", self._header + data
            )
        self._writes += 1


class EventLog:
    def __init__(self, run_folder: Folder, generation: int, rank: int) -> None:
        self._generation = generation
        self._log = Log(run_folder / "events", f"g{generation:06}-r{rank}", ".jsonl")

    def write(self, events: list[Record]) -> None:
        lines = (json.dumps({**event, "generation": self._generation}) + "\n" for event in events)
        self._log.write("".join(lines).encode())


def read_events(run_folder: Folder) -> Iterator[Record]:
    """Every event, generation by generation. A line that a kill cut short is passed over."""
    folder = run_folder / "events"
    for name in folder.names():
        if name.endswith(".jsonl"):
            for line in folder.read(name).splitlines():
                try:
                    yield json.loads(line)
                except ValueError:
                    continue


def history(run_folder: Folder) -> list[Record]:
    """The events that led to the run's present state, without steps that were lost or undone."""
    kept: dict[tuple[int, str], Record] = {}
    for event in read_events(run_folder):
        if event["kind"] == "start":
            kept = {key: old for key, old in kept.items() if old["step"] <= event["step"]}
        kept[event["step"], event["kind"]] = event
    return sorted(kept.values(), key=lambda event: event["step"])
