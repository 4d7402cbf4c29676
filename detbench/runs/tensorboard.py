"""Mirrors a run's figures into TensorBoard's files, if that is installed."""

import io
import time
from importlib.util import find_spec
from math import isfinite
from pathlib import Path
from typing import Any

from detbench import outputs
from detbench.terminal import one_line

EVENT_FILE = "tensorboard/events.out.tfevents.detbench"


def has_tensorboard() -> bool:
    return find_spec("tensorboard") is not None


def to_tensorboard(folder: Path, group: str, record: dict[str, Any]) -> None:
    """Append a record's finite numbers as scalars named `group/name`, at its `iteration`."""
    if not has_tensorboard():
        return
    # Its usual writer has a thread, which would hide a full disk and be forked with the loader.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    event = Event(wall_time=time.time(), step=record["iteration"])
    for name, value in record.items():
        if isinstance(value, float) and isfinite(value):
            event.summary.value.add(tag=one_line(f"{group}/{name}"), simple_value=value)
    framed = io.BytesIO()
    RecordWriter(framed).write(event.SerializeToString())
    outputs.append(folder / EVENT_FILE, framed.getvalue())
