"""A copy of the source with an environment of its own, under build/, for other versions' sake."""

import os
import shutil
import subprocess
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]


class Scratch:
    def __init__(self, name: str, borrows: bool = False) -> None:
        """It is made anew. With `borrows`, it sees this Python's packages too."""
        self._source = source = ROOT / "build" / name / "source"
        self._environment = source.with_name("env")
        # A copy, since the core is built anew and must not replace the checkout's.
        shutil.rmtree(source, ignore_errors=True)
        listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True)
        for path in filter(None, listed.split("\0")):
            (source / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / path, source / path)
        venv.create(self._environment, borrows, clear=True, symlinks=True, with_pip=True)

    def install(self, *requirements: str) -> None:
        """These, and then the project and etcd."""
        # pip would take minutes to find the versions of botocore that suit both s3fs and moto.
        self.run("python", "-m", "pip", "install", "--quiet", "uv")
        install = ["uv", "pip", "install", "--quiet", "--python", self._environment]
        self.run(*install, *requirements)
        self.run(*install, "--no-deps", "--no-build-isolation", "--editable", ".")
        self.run("sh", "scripts/install-etcd.sh", self._environment / "bin")
        self.run("python", "-c", "import torch; print('torch', torch.__version__)")

    def run(self, *words: object) -> None:
        """In the copy of the source, with the environment's programs."""
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables["PATH"] = f"{self._environment / 'bin'}{os.pathsep}{os.environ['PATH']}"
        if subprocess.run(list(map(str, words)), cwd=self._source, env=variables).returncode:
            command = " ".join(map(str, words[:3]))
            raise SystemExit(f"error: `{command} ...` failed, as it says above")
