"""`detbench export`: saves a checkpoint's model in the format that the output's suffix names."""

from pathlib import Path

from detbench import outputs
from detbench.assembly.standalone import load_standalone
from detbench.errors import InputError
from detbench.inference.export.onnx import export_onnx
from detbench.inference.export.safetensors import export_safetensors

_EXPORTERS = {".onnx": export_onnx, ".safetensors": export_safetensors}


def export(
    checkpoint: str,
    output: Path,
    *,
    config: str | None,
    overrides: list[str],
    threshold: float | None,
) -> None:
    exporter = _EXPORTERS.get(output.suffix.lower())
    if exporter is None or output.is_dir():
        raise InputError(f"--output is {output}. Name a FILE.onnx or a FILE.safetensors.")
    outputs.claim([output])
    cfg, model, classes = load_standalone(checkpoint, config, overrides, threshold)
    exporter(cfg, model, classes, output)
