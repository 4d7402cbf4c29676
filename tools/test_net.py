#!/usr/bin/env python3
"""Score a checkpoint: the same as `detbench test`."""

import sys

from detbench.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
