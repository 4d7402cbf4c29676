"""Mirrors a run's figures into TensorBoard's files, if that is installed."""

import time
from importlib.util import find_spec
from math import isfinite
from pathlib import Path
from typing import Any


def to_tensorboard(folder: Path, group: str, record: dict[str, Any]) -> None:
    """Append a record's finite numbers as scalars named `group/name`, at its `iteration`."""
    if find_spec("tensorboard") is None:
        return
    # Its usual writer has a thread, which would hide a full disk and be forked with the loader.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    event = Event(wall_time=time.time(), step=record["iteration"])
    for name, value in record.items():
        if isinstance(value, float) and isfinite(value):
            event.summary.value.add(tag=f"{group}/{name}", simple_value=value)
    (folder / "tensorboard").mkdir(exist_ok=True)
    with (folder / "tensorboard" / "events.out.tfevents.detbench").open("ab") as file:
        RecordWriter(file).write(event.SerializeToString())
