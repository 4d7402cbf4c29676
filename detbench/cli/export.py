"""`detbench export`."""

import argparse
from pathlib import Path

from detbench.cli.arguments import add_checkpoint_arguments
from detbench.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    parser.add_argument("--output", type=Path, required=True, help="FILE.onnx or FILE.safetensors")
    least = "least score in ONNX (default: the config's for scoring AP, usually 0.05)"
    parser.add_argument("--threshold", type=float, metavar="T", help=least)


def run(args: argparse.Namespace) -> None:
    from detbench.assembly.standalone import load_standalone
    from detbench.console import transcript
    from detbench.files import writing_to
    from detbench.inference.export.onnx import export_onnx
    from detbench.inference.export.safetensors import export_safetensors

    formats = {".onnx": export_onnx, ".safetensors": export_safetensors}
    export = formats.get(args.output.suffix.lower())
    if export is None or args.output.is_dir():
        raise InputError(f"--output is {args.output}. Name a FILE.onnx or a FILE.safetensors.")
    with transcript(to_stderr=True), writing_to(args.output):
        cfg, model, classes = load_standalone(
            args.checkpoint, args.config, args.set, args.threshold
        )
        args.output.parent.mkdir(parents=True, exist_ok=True)
        export(cfg, model, classes, args.output)
    print(f"Saved {args.output}, {args.output.stat().st_size / 2**20:.1f} MiB")
