"""The islands of a generation, from their heartbeats."""

from elastic_gpt.run.generations import Record

COLUMNS = (
    "island",
    "state",
    "speed",
    "share",
    "accepted",
    "waiting",
    "exchange",
    "sent",
    "fetched",
)


def furthest(beats: list[Record]) -> Record:
    """Of heartbeats that come newest first. An island that is joining has yet to catch up."""
    return max(beats, key=lambda beat: beat.get("island", {}).get("round", 0), default={})


def read_islands(beats: list[Record]) -> list[Record]:
    islands = sorted(
        (beat["island"] for beat in beats if "island" in beat), key=lambda i: i["name"]
    )

    def is_gone(island: Record) -> bool:
        """A round has gone without it, and it has not been heard since."""
        missed = max(beat["missing"].get(island["name"], 0) for beat in beats)
        return island["round"] < missed and island["state"] != "left"

    return [i | {"state": "missing", "share": 0.0} if is_gone(i) else i for i in islands]


def members(islands: list[Record]) -> list[str]:
    """The island of each worker that is there, or once all have gone, of the last to leave."""
    last = max((island["round"] for island in islands), default=0)
    there = [island for island in islands if island["state"] not in ("left", "missing")]
    there = there or [island for island in islands if island["round"] == last]
    return [island["name"] for island in there for _ in range(island["workers"])]


def rows(islands: list[Record]) -> list[tuple[str, ...]]:
    """Under `COLUMNS`."""
    return [
        (
            island["name"],
            _state(island),
            f"{island['speed']:,.0f}/s" if island["speed"] else "-",
            f"{island['share']:.0%}",
            "-" if island["accepted"] is None else f"{island['accepted']:.0%}",
            f"{island['waiting']:.0%}",
            f"{island['exchange_s']:.2f} s",
            f"{island['bytes_sent'] / 1e6:,.1f} MB",
            f"{island['bytes_received'] / 1e6:,.1f} MB",
        )
        for island in islands
    ]


def _state(island: Record) -> str:
    why = island["trouble"] if island["state"] not in ("left", "missing") else None
    return f"{island['state']} ({why})" if why else island["state"]
