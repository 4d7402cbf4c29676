"""`detbench train`, which is also tools/train_net.py."""

import argparse

import detbench
from detbench.cli.common.arguments import add_config_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, required=True)
    parser.add_argument("--skip-test", action="store_true", help="do not test the final model")


def run(args: argparse.Namespace) -> None:
    cfg = detbench.load_config(args.config, args.overrides)
    detbench.train(cfg, skip_test=args.skip_test)
