"""The peer links, and groups that form over them."""

import random
import threading
from contextlib import suppress

import pytest
import torch

from elastic_gpt.distributed.messages import Exit, ExitReason, GroupLost, Phase
from elastic_gpt.waiting import wait_for


def names(statuses):
    return sorted(status.node for status in statuses.values())


def test_a_status_reaches_every_peer_and_last_words_outlive_the_link(make_worker):
    a, b, c = map(make_worker, "abc")
    wait_for(lambda: names(a.peers.view.peers) == ["b", "c"], "the links")
    wait_for(lambda: len(b.peers.me.hears) == 2, "b's links")
    wait_for(lambda: b.peers.me.worker in c.peers.me.hears, "c's links")
    b.peers.update(facts={"long": "x" * 10**6}, exit_reason=ExitReason("failed", "a bug"))
    for other in (a, c):
        wait_for(lambda o=other: any(s.exit_reason for s in o.peers.view.heard), "the news")
    last_words = b.peers.me
    b.die()
    for other in (a, c):  # at once, though the timeout is a minute
        wait_for(lambda o=other: names(o.peers.view.dead) == ["b"], "the closed link", 10)
        assert other.peers.view.dead[last_words.worker] == last_words


def test_silence_is_noticed_and_the_one_that_froze_blames_nobody(make_worker):
    a, b = make_worker("a", timeout_s=1), make_worker("b", timeout_s=1)
    wait_for(lambda: a.peers.view.peers and b.peers.view.peers, "the links")
    blamed, judge = [], b.peers._judge
    b.peers._judge = lambda now: (judge(now), blamed.extend(b.peers.view.silent))
    thaw = b.freeze()
    wait_for(lambda: names(a.peers.view.silent) == ["b"], "silence")
    thaw()
    wait_for(lambda: names(a.peers.view.peers) == ["b"], "its return")
    assert blamed == []


def keep_summing(worker, sums):
    """A worker's life, with a sum of ones for a step."""
    peers, membership = worker.peers, worker.membership
    with suppress(Exit):
        while True:
            group = membership.next_group(lambda view: None)
            try:
                world = membership.connect(group)
                world.barrier()
                peers.update(progress=(1, 0))
                membership.begin_training()
                while not world.broadcast_json(membership.wants_change()):
                    sums[worker.name] = int(world.all_reduce(torch.ones(1))), group.nodes
                    peers.wait_for_news(peers.view, 0.01)
                membership.end_group_in_order()
            except GroupLost as error:
                membership.lose_group(str(error))


@pytest.mark.parametrize("seed", range(4))
def test_whatever_comes_and_goes_the_living_end_up_in_one_group(make_worker, seed):
    rng, sums, living, threads = random.Random(seed), {}, [], []

    def add(name):
        living.append(make_worker(name))
        threads.append(threading.Thread(target=keep_summing, args=(living[-1], sums), daemon=True))
        threads[-1].start()

    def kill(worker):
        living.remove(worker)
        worker.die()
        worker.peers.update(phase=Phase.LEAVING, exit_reason=ExitReason("failed", "it died"))

    def are_together():
        everyone = sorted(worker.name for worker in living)
        last = (sums.get(name, (0, [])) for name in everyone)
        return all((total, sorted(nodes)) == (len(everyone), everyone) for total, nodes in last)

    for number in range(14):  # mostly without waiting, so that faults strike during regroupings
        if len(living) < 2 or (len(living) < 5 and rng.random() < 0.6):
            add(f"node{number}")
        else:
            kill(rng.choice(living))
        threading.Event().wait(rng.choice([0, 0.005, 0.02, 0.1]))
    wait_for(are_together, f"one group, not {sums}")
    for worker in list(living):
        kill(worker)
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()
