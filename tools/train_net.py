#!/usr/bin/env python3
"""Train a model: the same as `detbench train`."""

import sys

from detbench.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
