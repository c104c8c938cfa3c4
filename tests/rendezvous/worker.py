"""A stand-in for the trainer: it prints its place in the group, then obeys files in a folder.

`finish` ends every worker with exit code 0, `finish-PID` one of them, and `crash-PID` one with 1.
`ask-PID` makes it ask for a new round, repeatedly. On SIGTERM it "saves" while `hold-PID` exists.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

from elastic_gpt.rendezvous.regroup import backend_name, find_regrouper

folder, pid = Path(sys.argv[1]), os.getpid()
signals = []
signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
regrouper = find_regrouper()
place = {
    "pid": pid,
    "backend": backend_name(),
    "regrouper": regrouper and regrouper.backend,
    "rank": int(os.environ["RANK"]),
    "world": int(os.environ["WORLD_SIZE"]),
    "restarts": int(os.environ["TORCHELASTIC_RESTART_COUNT"]),
    "master": os.environ["MASTER_ADDR"],
    "interface": os.environ.get("GLOO_SOCKET_IFNAME"),
}
sys.stdout.write(f"worker {json.dumps(place)}\n")

while not signals or (folder / f"hold-{pid}").exists():
    if (folder / "finish").exists() or (folder / f"finish-{pid}").exists():
        sys.exit(0)
    if (folder / f"crash-{pid}").exists():
        break
    if (folder / f"ask-{pid}").exists():
        regrouper.request()
    time.sleep(0.05)
sys.exit(1)
