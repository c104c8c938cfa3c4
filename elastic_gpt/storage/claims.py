"""Creating a file exactly once, in a store that has no conditional write.

Each contender writes a ticket and then lists the folder. Of two that overlap, at least the later
one sees the other's ticket, so whoever sees only its own is alone, and may write the file. The
others withdraw and try again. This needs a listing that shows every finished write.
"""

import contextlib
import hashlib
import random
import time

from elastic_gpt.storage.store import Store

# A ticket that stays for this long was left by a contender that died, or that is frozen. A write on
# a hung link ends well before.
ABANDONED_S = 90.0


def create_with_tickets(store: Store, path: str, data: bytes) -> list[str]:
    """Returns the abandoned tickets, if those are all that is in the way."""
    folder, _, name = path.rpartition("/")
    prefix = f".{name}.ticket-"
    own = prefix + hashlib.sha256(data).hexdigest()[:16]  # the same when a failure is retried
    first_seen: dict[str, float] = {}
    while True:
        began = time.monotonic()
        store.write(f"{folder}/{own}", [b"ticket"], durable=False)
        try:
            names = store.names(folder, "")
            if name in names:
                return []
            now = time.monotonic()
            rivals = (other for other in names if other.startswith(prefix) and other != own)
            first_seen = {rival: first_seen.get(rival, now) for rival in rivals}
            if not first_seen:
                store.write(path, [data], durable=True)
            if all(now - seen > ABANDONED_S for seen in first_seen.values()):
                return list(first_seen)
        finally:
            with contextlib.suppress(Exception):  # a ticket that stays only delays the others
                store.delete(f"{folder}/{own}")
        # A generator of its own: workers that share a seed would collide for ever.
        rounds = random.SystemRandom().uniform(0, 2 + 2 * len(first_seen))
        time.sleep(min(rounds * (time.monotonic() - began), ABANDONED_S / 10))
