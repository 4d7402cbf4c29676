"""Runs the command lines in a JSON file on this rank, and records each one's exit status.

Starting ranks takes longer than a tiny run does, so tests share one start.
"""

import json
import sys
from pathlib import Path

import torch.distributed as dist

from detbench.cli import main

dist.init_process_group("gloo")
file = Path(sys.argv[1])
statuses = {name: main(words) for name, words in json.loads(file.read_text()).items()}
file.with_suffix(f".{dist.get_rank()}").write_text(json.dumps(statuses))
dist.barrier()
dist.destroy_process_group()
