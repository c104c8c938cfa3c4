"""`python -m elastic_gpt` is `elastic-gpt`."""

import sys

from elastic_gpt.cli import main

sys.exit(main())
