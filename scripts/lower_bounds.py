"""Install each dependency at the lowest version that pyproject.toml allows, and test on them.

It all happens in build/lower-bounds, which is made anew each time and stays for a closer look.
"""

import argparse
import sys
import tomllib

from scripts.scratch import ROOT, Scratch

TOOLS = ("pytest", "pytest-timeout", "hypothesis", "markdown-it-py")
SERVERS = ("asyncssh", "moto[s3]", "flask", "flask-cors")
# Between them these use every dependency but matplotlib, which only the benchmarks import.
TESTS = (
    "tests/test_manual.py::test_one_node",
    "tests/test_manual.py::test_two_nodes_lose_the_leader",
    "tests/test_released.py",
    "tests/data/test_rows.py",
    "tests/data/test_sources.py",
    "tests/operate/test_tracker.py",
    "tests/storage/test_folder.py",
    "tests/use/test_export.py",
    "tests/use/test_gguf.py",
    "tests/use/test_onnx.py",
    "tests/use/test_push.py",
)


def lowest_versions() -> list[str]:
    """The requirements of the build, the package and its users' extras, with == for >=."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    declared = [*settings["build-system"]["requires"], *settings["project"]["dependencies"]]
    for extra, requirements in settings["project"]["optional-dependencies"].items():
        declared += requirements if extra != "dev" else []
    if unbounded := [line for line in declared if ">=" not in line]:
        raise SystemExit(f"error: pyproject.toml gives {unbounded[0]} no lower bound")
    return [line.replace(">=", "==") for line in declared]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--keep-torch",
        action="store_true",
        help="use this Python's torch, and spare a download of several GB",
    )
    keep_torch = parser.parse_args().keep_torch
    if keep_torch and sys.prefix != sys.base_prefix:
        parser.error("--keep-torch cannot borrow from a venv; use a conda environment or an image")
    pins = [pin for pin in lowest_versions() if not (keep_torch and pin.startswith("torch=="))]

    scratch = Scratch("lower-bounds", borrows=keep_torch)
    scratch.install(*pins, *TOOLS, *SERVERS)
    print(*pins, flush=True)
    scratch.run("python", "-m", "pytest", "-q", "-m", "not slow", *TESTS)


if __name__ == "__main__":
    main()
