"""Prints what SkyPilot's parser makes of a job. It runs in SkyPilot's environment, not in ours.

usage: in_skypilot.py FILE NAME=VALUE...
"""

import json
import sys


def refuse_the_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        raise RuntimeError(f"parsing must need no network, but there was a {event}")


sys.addaudithook(refuse_the_network)

import sky  # noqa: E402
import yaml  # noqa: E402

with open(sys.argv[1]) as file:
    document = yaml.safe_load(file)
given = [tuple(word.split("=", 1)) for word in sys.argv[2:]]
secrets = [pair for pair in given if pair[0] in document["secrets"]]
task = sky.Task.from_yaml_config(document, [pair for pair in given if pair not in secrets], secrets)
task.validate_name()
task.validate_run()
[resources] = task.resources
# Only SkyPilot's server refuses an unknown key here, so the test does it in its place.
schema = sky.utils.schemas.get_resources_schema()["properties"]["job_recovery"]["anyOf"][1]
found = {
    "nodes": task.num_nodes,
    "spot": resources.use_spot,
    "recovery": resources.job_recovery,
    "recovery_keys": list(schema["properties"]),
    "envs": task.envs,
    "secrets": sorted(task.secrets),
    "run": task.run,
}
print(json.dumps(found))
