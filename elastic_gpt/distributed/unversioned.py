"""Workers of the first release, whose links have no handshake. They are never peers.

Such a worker hangs up on a call, and begins its own with the id of the worker that it dials and its
status. That is enough for the two to name the trouble, and for the one that came later to leave.
"""

import json
from dataclasses import asdict

from elastic_gpt.distributed.handshake import Introduction
from elastic_gpt.distributed.messages import Contact

PROTOCOL = 1


def introduction(status: bytes) -> tuple[str, Introduction]:
    """The worker that sent this, and what it would have answered to a call."""
    fields = json.loads(status)
    said = Introduction(
        fields["node"],
        PROTOCOL,
        "0.1.0",
        has_secret=False,
        generation=fields["witness"][0] if fields["witness"] else 0,
        incumbent=fields["incumbent"],
    )
    return fields["contact"]["worker"], Introduction.from_stranger(asdict(said))


def notice(worker: str, me: Introduction, contact: Contact) -> bytes:
    """Two lines, on which that worker leaves with an error unless its claim is the better one."""
    status = {
        "contact": asdict(contact),
        "node": me.node,
        "phase": "leaving",
        "group": None,
        "exit_reason": None,
        "incumbent": me.incumbent or me.generation > 0,
        "facts": {"the peer protocol": f"{me.protocol} (a later release of elastic-gpt)"},
    }
    return f"{worker}\n{json.dumps(status)}\n".encode()
