"""The entry point for torchrun: `torchrun ... -m elastic_gpt.train --data DATA --out RUN`."""

import sys

from elastic_gpt.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
