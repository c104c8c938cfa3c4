"""Make an environment over this Python's packages, with the wheels and a copy of the checkout.

It needs no network, and changes neither this Python nor the checkout.
"""

import gzip
import re
import shutil
import site
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDERS = ("elastic_gpt", "ext", "tests", "benchmarks", "scripts", "deploy")
FILES = ("pyproject.toml", "setup.py", "README.md", "LICENSE")


def install(source: Path, environment: Path, wheels: Path) -> None:
    for name in FOLDERS:
        built = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(ROOT / name, source / name, ignore=built)
    for name in FILES:
        shutil.copy(ROOT / name, source)

    # --system-site-packages would not do: an image's Python may itself be a virtual environment.
    venv.create(environment, symlinks=True)
    (packages,) = environment.glob("lib/python*/site-packages")
    borrowed = [
        *site.getsitepackages(),
        *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE),
    ]
    (packages / "zz-borrowed.pth").write_text("\n".join(borrowed) + "\n")

    pip = [f"{environment}/bin/python", "-m", "pip", "install", "--quiet", "--no-index"]
    pip += ["--no-deps", "--ignore-installed", "--no-compile", "--disable-pip-version-check"]
    if not (found := sorted(wheels.glob("*.whl"))):
        print(f"{wheels} has no wheels, so this Python must have every dependency")
    elif subprocess.run([*pip, *found]).returncode:
        python = "{}.{}".format(*sys.version_info)
        raise SystemExit(f"error: gather the wheels with `make gpu-wheels IMAGE_PYTHON={python}`")
    if subprocess.run([*pip, "--no-build-isolation", "--editable", source]).returncode:
        raise SystemExit("error: building needs `make gpu-wheels`, g++ and Python's headers")
    print(f"installed elastic-gpt and {len(found)} wheels")

    if (wheels / "etcd.gz").exists():
        etcd = environment / "bin/etcd"
        etcd.write_bytes(gzip.decompress((wheels / "etcd.gz").read_bytes()))
        etcd.chmod(0o755)
        if subprocess.run(["sh", "-c", '"$0" --version', etcd]).returncode:
            etcd.unlink()
            print("the gathered etcd does not run here, so going on without it")


def check_torch(found: str) -> None:
    """pip does not, since it is told to leave the dependencies alone."""
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (wanted,) = (line for line in declared if line.startswith("torch>"))
    lowest, beyond, own = (
        (int(major), int(minor))
        for major, minor in re.findall(r"(?:>=|<| )(\d+)\.(\d+)", f"{wanted} {found}")
    )
    if not lowest <= own < beyond:
        raise SystemExit(f"error: this Python has torch {found}, and elastic-gpt needs {wanted}")


if __name__ == "__main__":
    install(*map(Path, sys.argv[1:]))
    check_torch(version("torch"))  # last, so that the other parts can still show how it fares
