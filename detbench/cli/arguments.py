"""The arguments that several commands share."""

import argparse
from pathlib import Path

from detbench.files import checked_path


def add_config_arguments(parser: argparse.ArgumentParser, *, default: str | None = None) -> None:
    """Add the arguments of a command that runs a config. Without a default, one must be given."""
    config_help = "a YAML file, or a shipped recipe's path under configs/"
    if default:
        config_help += " (default: %(default)s)"
    parser.add_argument(
        "--config",
        "--config-file",
        metavar="FILE",
        default=default,
        required=default is None,
        help=config_help,
    )
    parser.add_argument(
        "--nproc", type=positive, default=1, metavar="N", help="processes, one per GPU"
    )
    # torch.distributed.launch passes this. The environment says the same, and is what is read.
    parser.add_argument("--local-rank", "--local_rank", type=int, help=argparse.SUPPRESS)
    add_overrides(parser)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="KEY VALUE", help="config keys to change"
    )


def check_paths(args: argparse.Namespace) -> None:
    """Refuse any argument of the type `Path` that no file can be reached by."""
    for value in vars(args).values():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, Path):
                checked_path(item, "path")


def positive(text: str) -> int:
    """Read an argument that is a whole number above 0."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a file, or a run's folder")
    parser.add_argument("--config", metavar="FILE", help="only for a checkpoint that holds none")
    parser.add_argument(
        "--set",
        nargs=2,
        action="extend",
        default=[],
        metavar=("KEY", "VALUE"),
        help="a config key to change; may be repeated",
    )
