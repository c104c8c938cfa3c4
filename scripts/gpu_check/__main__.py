"""Check the CUDA and NCCL paths on one GPU, with no network, in ten minutes.

This needs only the standard library: its first part installs the rest.
"""

import argparse
import dataclasses
import os
import signal
import sys
import tempfile
from pathlib import Path

from scripts.gpu_check.install import ROOT
from scripts.gpu_check.runner import Part, run_parts

REHEARSAL_PATIENCE = 4  # a CPU takes that much longer, mostly to compile
TITLES = {
    "cuda": "GPU check",
    "cpu": "GPU check, rehearsed on the CPU: nothing here is from a GPU",
}


def parts(device: str, source: Path, environment: Path, wheels: Path) -> list[Part]:
    """Their seconds add up to 580. Those that matter most come first."""
    python, on_gpu = environment / "bin/python", device == "cuda"
    # Collecting the other files would import packages that the image lacks.
    tests = [
        path.relative_to(ROOT)
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if "mark.cuda" in path.read_text(encoding="utf-8")
    ]
    side_by_side = min(4, (os.cpu_count() or 1) // 4)  # the tests mostly wait for imports
    pytest = [python, "-m", "pytest", "-v", "--durations=5", "-m", "cuda", "-n", side_by_side]
    install = [sys.executable, ROOT / "scripts/gpu_check/install.py", source, environment, wheels]
    preset = "base" if on_gpu else "tiny"
    throughput = [python, "-m", "benchmarks.throughput", "--rounds=1", "--seconds=2", "--only"]
    kills = "is_killed or is_aborted"
    found = [
        Part("install", 40, install),
        Part(
            "doctor", 15, [python, "-m", "elastic_gpt", "doctor", "--device", device, "--compile"]
        ),
        Part("main job", 90, [python, "-m", "scripts.gpu_check.main_job", device]),
        Part("plain loop", 150, [*throughput, "dial"]),
        Part("killed rank", 90, [*pytest, "-rP", "-k", kills, *tests], must_print="2 passed"),
        Part("tests", 120, [*pytest, "-k", f"not ({kills})", *tests], must_print=r"\d+ passed"),
        Part("throughput", 40, [*throughput, preset, "--rows=ours, compiled"]),
        Part("snapshots", 15, [python, "-m", "benchmarks.snapshot", "--config", preset]),
        Part("profile", 20, [*throughput, "profile"]),
    ]
    patience = 1 if on_gpu else REHEARSAL_PATIENCE
    return [dataclasses.replace(part, seconds=part.seconds * patience) for part in found]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=TITLES, default="cuda", help="cpu rehearses")
    parser.add_argument("--wheels", type=Path, default=Path("wheels"))
    parser.add_argument("--report", type=Path, default=Path("results/gpu-check.md"))
    arguments = parser.parse_args()
    for number in (signal.SIGINT, signal.SIGTERM):  # a shell's background job ignores the first
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        source, environment = Path(scratch, "source"), Path(scratch, "environment")
        source.mkdir()
        env = os.environ | {
            "PATH": f"{environment / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "PYTHONPATH": str(source),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
            "ELASTIC_GPT_TEST_DEVICE": arguments.device,
        }
        # All ranks are on this machine, which may have no other interface.
        env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} | env
        if arguments.device == "cpu":
            env["CUDA_VISIBLE_DEVICES"] = ""
        chosen = parts(arguments.device, source, environment, arguments.wheels.absolute())
        passed = run_parts(chosen, source, env, arguments.report, TITLES[arguments.device])
    print(f"{'All' if passed else 'Not all'} parts passed. The report is {arguments.report}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
