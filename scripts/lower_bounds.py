"""Install each dependency at the lowest version that pyproject.toml allows, and test on them.

It all happens in build/lower-bounds, which is made anew each time and stays for a closer look.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "build" / "lower-bounds" / "source"
ENVIRONMENT = SOURCE.with_name("env")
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


def run(*words: object) -> None:
    """In the copy of the source, with the new environment's programs."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["PATH"] = f"{ENVIRONMENT / 'bin'}{os.pathsep}{os.environ['PATH']}"
    if subprocess.run(list(map(str, words)), cwd=SOURCE, env=variables).returncode:
        raise SystemExit(f"error: `{' '.join(map(str, words[:3]))} ...` failed, as it says above")


def copy_source() -> None:
    """The core is built anew, and must not replace the checkout's."""
    shutil.rmtree(SOURCE, ignore_errors=True)
    listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
    for name in filter(None, listed.split("\0")):
        (SOURCE / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, SOURCE / name)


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

    copy_source()
    venv.create(
        ENVIRONMENT, system_site_packages=keep_torch, clear=True, symlinks=True, with_pip=True
    )
    # pip would take minutes to find the versions of botocore that suit both s3fs and moto.
    run("python", "-m", "pip", "install", "--quiet", "uv")
    install = ["uv", "pip", "install", "--quiet", "--python", ENVIRONMENT]
    run(*install, *pins, *TOOLS, *SERVERS)
    run(*install, "--no-deps", "--no-build-isolation", "--editable", ".")
    run("sh", "scripts/install-etcd.sh", ENVIRONMENT / "bin")
    print(*pins, flush=True)
    run("python", "-c", "import torch; print('torch', torch.__version__)")
    run("python", "-m", "pytest", "-q", "-m", "not slow", *TESTS)


if __name__ == "__main__":
    main()
