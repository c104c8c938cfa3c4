"""Measurements that fail, for the benchmarks' workers to import."""

import time


def hang():
    time.sleep(600)


def exhaust():
    raise MemoryError
