"""`detbench test`, which is also tools/test_net.py."""

import argparse
import os

import detbench
from detbench.cli.common.arguments import add_config_arguments, split_off_overrides
from detbench.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--ckpt",
        metavar="CHECKPOINT",
        help="a file, or a run's folder. It needs no --config, and may also be given as the first "
        "argument (default: the newest in OUTPUT_DIR, or else MODEL.WEIGHT)",
    )


def run(args: argparse.Namespace) -> None:
    from detbench.workflows.evaluate import config_of_checkpoint

    paths, overrides = split_off_overrides(args.overrides)
    checkpoint = args.ckpt
    if (
        checkpoint is None
        and paths
        and _could_be_checkpoint(paths[0], has_config=bool(args.config))
    ):
        checkpoint = paths.pop(0)
    overrides = paths + overrides  # `load_config` explains any word that is left over.

    if args.config:
        cfg = detbench.load_config(args.config, overrides)
    elif checkpoint:
        cfg = config_of_checkpoint(checkpoint, overrides)
    else:
        raise InputError("Name a checkpoint or a run's folder to test, or give --config FILE.")
    detbench.evaluate(cfg, checkpoint)


def _could_be_checkpoint(word: str, *, has_config: bool) -> bool:
    """Beside a config, a word that names no file is more likely a misspelt key."""
    return not has_config or os.path.exists(word)
