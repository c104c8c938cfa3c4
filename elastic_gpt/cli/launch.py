"""Train on this node, alone or with others. Give every node the same command.

It takes the flags of `elastic-gpt train` as well, or else SCRIPT.py and its arguments, for a
script that uses Trainer. Running it again resumes or joins the run.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import json
import os
import re
import shlex
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from elastic_gpt.cli.arguments import Parser, positive_int, split_off_script, whole_number
from elastic_gpt.errors import Error, UserError, report, warn

if TYPE_CHECKING:
    from elastic_gpt.launch.agent import Ending
    from elastic_gpt.launch.lock import LaunchLock
    from elastic_gpt.launch.notifier import Notifier
    from elastic_gpt.launch.plan import Cluster, LaunchPlan
    from elastic_gpt.run.folder import Run

DEFAULT_NODES = (1, 64)
_TRAINER = "elastic_gpt.train"


def main(argv: list[str]) -> int:
    own, script = split_off_script(argv)
    options, training = _parser().parse_known_args(own)
    if options.log and not options.detach:
        raise UserError("--log is where --detach writes; add --detach, or redirect the output")
    if script and training:
        raise UserError(f"launch has no flag {training[0]}; a script's own arguments follow it")
    return _launch_script(options, own, script) if script else _launch_gpt(options, argv, training)


def _launch_script(options: argparse.Namespace, own: list[str], script: list[str]) -> int:
    """Only the script knows where its run is, so its name and arguments identify the job."""
    from elastic_gpt.launch import notifier
    from elastic_gpt.launch.agent import run_agent
    from elastic_gpt.launch.lock import LaunchLock
    from elastic_gpt.launch.plan import make_plan
    from elastic_gpt.options import Options
    from elastic_gpt.run.folder import Run
    from elastic_gpt.run.launches import Launches

    program, *arguments = script
    digest = hashlib.sha256(json.dumps(arguments).encode()).hexdigest()
    place = f"memory://{digest}/{Path(program).stem}"
    plan = make_plan(read_cluster(options), Options(), place, options.restarts)
    urls = options.notify or os.environ.get(notifier.VARIABLE, "").split()
    owner, lock, runs = notifier.Notifier(urls, program), LaunchLock(plan), list[Run]()
    if options.dry_run:
        print(plan.shell_line(program, arguments))
        return 0
    with lock.take({}) as held, contextlib.ExitStack() as stack:
        if held is None:
            print(f"{program} is already launched on this node, as process {lock.holder()}")
            return 0
        if not options.detach:
            stop = threading.Event()

            def attend(url: str) -> None:
                runs.append(Run(url, Options().storage_timeout))
                stack.enter_context(Launches(Run(url)).attend(lock.node, stop))

            print(plan.shell_line(program, arguments), flush=True)
            variables = plan.variables()
            variables.pop("PYTHONSAFEPATH", None)  # a script imports what lies beside it
            command = plan.command(program, arguments)
            ending = run_agent(command, variables, held, stop, owner.send, attend)
    if options.detach:
        return _detach(lock, plan, options, own, urls, script)
    return _conclude(runs[0] if runs else Run(program), ending, lambda: False, options, owner)


def _launch_gpt(options: argparse.Namespace, argv: list[str], training: list[str]) -> int:
    from elastic_gpt.cli.training_flags import parse_training_flags
    from elastic_gpt.islands.rounds import check_store
    from elastic_gpt.launch import checks, notifier, unapplied
    from elastic_gpt.launch.agent import Ending
    from elastic_gpt.launch.lock import LaunchLock
    from elastic_gpt.launch.plan import make_plan
    from elastic_gpt.run.folder import Run

    cluster = read_cluster(options)
    data, out, config = parse_training_flags(training, "elastic-gpt launch")
    run, urls = Run(out), options.notify or os.environ.get(notifier.VARIABLE, "").split()
    owner = notifier.Notifier(urls, str(run))
    mix = checks.check_request(run, data, config)[1].record(config.model.context).get("mix")
    patient = Run(out, config.storage_timeout)
    is_finished = partial(checks.is_finished, patient, config.budget, mix)
    # A node that boots after the end must not wait for peers, or an etcd, that are long gone.
    if not options.dry_run and is_finished():
        print(f"{run} has finished; to train on, give a larger budget such as --steps", flush=True)
        return _conclude(patient, Ending(is_finished=True), is_finished, options, owner)
    plan = make_plan(cluster, config, out, options.restarts)
    if options.dry_run:
        print(plan.shell_line(_TRAINER, training))
        return 0
    run.folder.check_writable("--out")
    if config.sync_every:
        check_store(run.folder)
    else:
        checks.check_no_rival(run, plan.job)
    lock, request = LaunchLock(plan), unapplied.describe_request(options, data, config)
    with lock.take(request) as held:
        if held is None:
            holder, running, shown = lock.holder(), lock.request(), shlex.quote(str(run))
            print(f"{run} is already launched on this node, as process {holder}", flush=True)
            if running and (text := unapplied.explain(running, request, argv, shown, holder)):
                warn(text)
            return 0
        ending = None if options.detach else _train(run, plan, training, lock.node, held, owner)
    if ending:
        return _conclude(patient, ending, is_finished, options, owner)
    return _detach(lock, plan, options, argv, urls, [])


def _detach(
    lock: LaunchLock,
    plan: LaunchPlan,
    options: argparse.Namespace,
    own: list[str],
    urls: list[str],
    script: list[str],
) -> int:
    from elastic_gpt.launch import notifier

    foreground = _add_detach_flags(Parser("launch", None)).parse_known_args(own)[1] + script
    variables = {notifier.VARIABLE: " ".join(urls)}  # which `ps` does not show
    return lock.detach(foreground, variables, options.log or lock.default_log, plan.joins)


def _train(
    run: Run, plan: LaunchPlan, training: list[str], node: str, lock: int, owner: Notifier
) -> Ending:
    from elastic_gpt.launch.agent import run_agent
    from elastic_gpt.run.launches import Launches

    print(plan.shell_line(_TRAINER, training), flush=True)
    with Launches(run).attend(node) as stop:
        ending = run_agent(
            plan.command(_TRAINER, training), plan.variables(), lock, stop, owner.send
        )
    if stop.is_set():
        print("this node has left, since `elastic-gpt stop` asked for it", flush=True)
    return ending


def _conclude(
    run: Run,
    ending: Ending,
    is_finished: Callable[[], bool],
    options: argparse.Namespace,
    owner: Notifier,
) -> int:
    from elastic_gpt.launch import finish

    failure, code, is_due = ending.failure, ending.code, False
    try:
        if options.on_finish and not code and (ending.is_finished or is_finished()):
            finish.check_last_snapshot(run)
            is_due = True
    except Error as error:
        failure, code = str(error), report(error)
    if failure:
        owner.send(f"this node has failed: {failure}")
    owner.flush()
    if failure and options.on_fail:
        finish.run_on_fail(options.on_fail, run, failure)
    if is_due:
        try:
            finish.run_on_finish(options.on_finish, run)
        except Error as error:  # the machine may still be billing
            owner.send(str(error))
            owner.flush()
            raise
    return code


def add_cluster_flags(parser: Parser) -> None:
    """The flags that `launch` and `doctor` share."""
    add = parser.add_argument
    add("--etcd", metavar="HOST:PORT", help="one endpoint or several; leave out for a single node")
    add(
        "--nodes",
        type=_node_range,
        metavar="MIN:MAX",
        help="how many nodes may train; more wait as spares (default with --etcd: 1:64)",
    )
    add(
        "--workers", type=positive_int, metavar="N", help="on this node (default: one for each GPU)"
    )
    add("--address", metavar="IP", help="where peers reach this node (default: the route to etcd)")
    add("--id", help="the job's name in etcd (default: derived from --out)")
    add(
        "--etcd-option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an option of the etcd3 backend, such as cacert=ca.pem; may be repeated",
    )


def read_cluster(options: argparse.Namespace) -> Cluster:
    from elastic_gpt.launch.plan import Cluster

    if options.etcd is None:
        if options.nodes not in (None, (1, 1)) or options.etcd_option or options.address:
            raise UserError("--nodes, --address and --etcd-option need --etcd HOST:PORT")
        return Cluster(workers=options.workers, job=options.id)
    least, most = options.nodes or DEFAULT_NODES
    settings = dict(map(_etcd_option, options.etcd_option))
    return Cluster(
        options.etcd, settings, least, most, options.workers, options.address, options.id
    )


def _parser() -> Parser:
    parser = Parser("launch", __doc__)
    parser.usage = (
        "%(prog)s [--etcd HOST:PORT --nodes 1:2] [--data DATA] --out RUN [training flags]\n"
        "       %(prog)s [--etcd HOST:PORT --nodes 1:2] SCRIPT.py [its arguments]"
    )
    add_cluster_flags(parser)
    add = _add_detach_flags(parser).add_argument
    add(
        "--restarts",
        type=whole_number,
        default=3,
        metavar="N",
        help="how often this node's own workers may fail; other nodes cost none (default: 3)",
    )
    add("--on-finish", metavar="COMMAND", help="run it once the run's last snapshot is verified")
    add("--on-fail", metavar="COMMAND", help="run it if this node gives up; see $ELASTIC_GPT_CAUSE")
    add("--dry-run", action="store_true", help="check, print the torchrun line and start nothing")
    return parser


def _add_detach_flags(parser: Parser) -> Parser:
    """Those that a detached launch does not get on its command line."""
    add = parser.add_argument
    add(
        "--notify",
        action="append",
        metavar="URL",
        help="a webhook or an apprise URL, for the end, failures, blow-ups and lost nodes",
    )
    add("--detach", action="store_true", help="go on in the background, whatever the terminal does")
    add("--log", type=Path, metavar="FILE", help="for --detach (default: in the cache folder)")
    return parser


def _node_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]+)(?::([0-9]+))?", text)
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise argparse.ArgumentTypeError(f"expected a number or a range such as 1:4, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


def _etcd_option(text: str) -> tuple[str, str]:
    """A value is never repeated in a message: it may be a password."""
    name, _, value = text.partition("=")
    if name == "password":
        raise UserError("a password would show in `ps`; give --etcd-option password_file=FILE")
    if not value or re.search("[,;]", text):  # torchrun would split it there
        raise UserError("--etcd-option takes one NAME=VALUE, with no , or ; in it; repeat the flag")
    return name, value
