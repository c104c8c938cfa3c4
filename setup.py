"""Builds the BPE core. Everything else about the package is in pyproject.toml."""

from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

ParallelCompile().install()

setup(
    ext_modules=[
        Pybind11Extension(
            "elastic_gpt.tokenizer._bpe",
            ["ext/bindings.cpp", "ext/encoder.cpp", "ext/learner.cpp", "ext/merger.cpp"],
            depends=sorted(glob("ext/*.h")),
            cxx_std=17,
            # No -march: a wheel must run on any machine of its architecture.
            extra_compile_args=["-O3", "-pthread"],
            extra_link_args=["-pthread"],
        )
    ]
)
