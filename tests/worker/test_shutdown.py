"""Who saves, and what the agent is told."""

import os
import signal
from dataclasses import replace
from unittest.mock import Mock

import pytest

from elastic_gpt.distributed.agents import Agent
from elastic_gpt.distributed.messages import ExitReason, Phase
from elastic_gpt.distributed.peers import Peers
from elastic_gpt.distributed.watchdog import Signals
from elastic_gpt.distributed.worker_env import WorkerEnv
from elastic_gpt.errors import StorageError
from elastic_gpt.run.folder import Run
from elastic_gpt.run.generations import Replaced
from elastic_gpt.worker import rescue
from elastic_gpt.worker.recorder import Term
from elastic_gpt.worker.shutdown import Shutdown, count_failed_meeting
from elastic_gpt.worker.storage_health import StorageHealth
from tests.distributed.statuses import group, status, view

ABC = group("abc")
FINISHED = ExitReason("finished", "it reached 9 steps", job_wide=True)


def leaving(name, **fields):
    return status(name, Phase.LEAVING, **{"group": ABC, "rescue": "able"} | fields)


@pytest.mark.parametrize(
    ("changes", "savers"),
    [
        ({}, "a"),
        ({"a": {"rescue": "unable"}}, "b"),
        ({"a": {"storage_trouble": True}}, "b"),
        ({"c": {"progress": (1, 111)}}, "c"),
        ({name: {"storage_trouble": True} for name in "abc"}, "abc"),
    ],
)
def test_who_has_the_turn_to_save(changes, savers):
    workers = [leaving(name, **changes.get(name, {})) for name in "abc"]
    views = (view(me, *(other for other in workers if other is not me)) for me in workers)
    assert "".join(seen.me.node for seen in views if rescue._has_the_turn(seen)) == savers


def test_a_worker_leaves_once_others_train_without_it_and_no_sooner():
    def may_leave(phase, nodes):
        return rescue._has_successor(view(leaving("a"), status("b", phase, group=group(nodes, 2))))

    assert may_leave(Phase.TRAINING, "bc")
    assert not may_leave(Phase.CONNECTING, "bc") and not may_leave(Phase.TRAINING, "abc")


def shut_down(reason, *peers, signalled=None, nodes=3):
    agent, signals = Agent(WorkerEnv("job", "a", nodes=nodes, agent_pid=os.getppid())), Signals()
    agent.excuse, agent.give_up = Mock(), Mock()
    agent.regrouper = Mock(
        request=Mock(side_effect=lambda: setattr(signals, "first", signal.SIGTERM))
    )
    own = Peers(agent, status("a", Phase.TRAINING, group=ABC), 60)
    own.view, own.close, signals.first = view(own.me, *peers), Mock(), signalled
    shutdown = Shutdown(own, Mock(), agent, signals)
    code = shutdown.exit_code(shutdown.run(reason))
    assert (own.me.phase, own.me.exit_reason.cause) == (Phase.LEAVING, reason.cause)
    agent.listener.close()
    return code, agent


def test_a_restart_is_asked_for_and_costs_no_failure():
    code, agent = shut_down(ExitReason("interrupted", "stuck", asks_restart=True))
    assert (code, agent.regrouper.request.call_count) == (128 + signal.SIGTERM, 1)


def test_a_signalled_worker_asks_for_nothing():
    code, agent = shut_down(ExitReason("signalled", "got SIGUSR1"), signalled=signal.SIGUSR1)
    assert (code, agent.regrouper.request.call_count) == (128 + signal.SIGUSR1, 0)


def test_a_mistake_is_told_to_the_user_and_the_agent(capsys):
    code, agent = shut_down(ExitReason("failed", "bad flag", exit_code=2))
    agent.give_up.assert_called_once_with(is_mistake=True)
    assert (code, capsys.readouterr().err) == (2, "error: bad flag\n")


def test_the_exit_barrier_is_told_of_the_nodes_that_are_gone():
    code, agent = shut_down(FINISHED, leaving("b", node_rank=2, exit_reason=FINISHED))
    agent.excuse.assert_called_once_with(1)
    assert code == 0


def test_workers_that_never_meet_give_up(tmp_path):
    reason = ExitReason("interrupted", "node b was not heard", asks_restart=True)
    outcomes = [count_failed_meeting(Run(str(tmp_path)), "a", reason).outcome for _ in range(3)]
    assert outcomes == ["interrupted", "interrupted", "failed"]


def test_a_failure_in_the_last_group_is_what_the_run_records():
    bug, lost = ExitReason("failed", "a bug"), ExitReason("interrupted", "node b failed")
    seen = view(leaving("a"), dead=[leaving("b", exit_reason=bug)])
    assert rescue._most_telling(lost, seen) == bug
    assert rescue._most_telling(lost, replace(seen, me=leaving("a", group=group("ac", 2)))) == lost


def test_a_group_that_finds_itself_replaced_does_not_end_the_job():
    agent = Agent(WorkerEnv("job", "a"))
    peers, replica = Peers(agent, leaving("a", exit_reason=FINISHED), 60), Mock(run_id="none")
    replica.recorder.health, replica.state.config.storage_timeout = StorageHealth(), 0
    replica.state.layout.shards, replica.recorder.term = None, Term(peers.me.group, 0, {})
    replica.recorder.take_charge.side_effect = Replaced("generation 9 has taken over")
    reason = rescue.Rescue(replica, peers, Signals()).run(FINISHED)
    assert (reason.outcome, reason.asks_restart, peers.me.rescue) == ("interrupted", True, "unable")
    agent.listener.close()


def test_storage_is_troubled_while_it_fails_or_hangs():
    now = [0.0]
    health = StorageHealth(lambda: now[0])
    with pytest.raises(StorageError), health.watching():
        raise StorageError("read-only")
    assert health.is_troubled(slow_s=4)
    with health.watching():
        pass
    with health.watching():
        assert not health.is_troubled(slow_s=4)
        now[0] = 5
        assert health.is_troubled(slow_s=4)
