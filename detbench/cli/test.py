"""`detbench test`, which is also tools/test_net.py."""

import argparse

import detbench
from detbench.cli.arguments import add_config_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--ckpt", metavar="FILE", help="default: the newest, or else MODEL.WEIGHT")


def run(args: argparse.Namespace) -> None:
    cfg = detbench.load_config(args.config, args.overrides)
    detbench.evaluate(cfg, args.ckpt)
