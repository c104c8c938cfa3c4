"""A simulated agent as a process, light enough to start in numbers on test hosts.

It answers each line of input with a number: its "round", or the "size" of its running group.
"""

import sys

from benchmarks.regroup import SimulatedAgent
from elastic_gpt.rendezvous.options import Options

agent = SimulatedAgent(Options.parse(sys.argv[1], "job", 1, 8, {"lease": 3}))
for line in sys.stdin:
    if line == "regroup\n":
        agent.ask_to_regroup("a test")
    running = agent.groups and agent.record.state == "running"
    size = len(agent.groups[-1].seats) if running else 0
    print(size if line == "size\n" else agent.record.round, flush=True)
