"""The stages of acceleration. Each is checked on example inputs against the plain path.

Every stage runs on all ranks together, and counts as failed on all if it fails on one.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from detbench.acceleration.graphs import Function, capture
from detbench.acceleration.state import changed_state
from detbench.acceleration.together import either_agrees, together
from detbench.errors import Mismatch, some
from detbench.ops.kernels.check import check_kernels
from detbench.runtime.device import forget_peak_memory
from detbench.runtime.time_limit import time_limit

CAPTURE_SECONDS = 120.0  # for each shape; compiling is over by then


class Workload(NamedTuple):
    """What is to be accelerated."""

    function: Function  # of fixed shapes
    reference: Function  # computes the same on the plain path
    model: nn.Module  # holds all the state that they use
    autocast: Callable[[], AbstractContextManager[Any]]  # for `function`
    device: torch.device
    has_collectives: bool  # within a pass, as SyncBN on several ranks has


class Examples(NamedTuple):
    """Inputs of one shape."""

    for_capture: Any
    for_checks: tuple[Any, Any]  # A mismatch on the first is tried again on the second.


class SelfCheck(Protocol):
    """Knows what the function's outputs mean. Its comparisons raise Mismatch."""

    def measure(self, function: Function, inputs: Any) -> Any: ...

    def compare_with_reference(self, found: Any, expected: Any) -> None: ...

    def compare_replay(self, found: Any, expected: Any) -> None:
        """Compare a graph with the very function that it recorded."""


class Stages:
    """Each stage builds on those that passed before it, and raises if it fails."""

    def __init__(self, workload: Workload, examples: list[Examples], check: SelfCheck) -> None:
        self.workload = workload
        self.examples = examples
        self.check = check
        self.function = workload.reference  # the last one that passed its check
        self.graphs: list[Function] = []
        self.rebound_tensors: list[str] = []

    def check_kernels(self) -> None:
        together(partial(check_kernels, self.workload.device, training=True))

    def check_python_state(self) -> None:
        """Refuse a model whose passes change attributes that compiled code takes as fixed."""
        self._run_passes(self._check_python_state)

    def compile(self) -> None:
        torch._dynamo.config.optimize_ddp = False  # It would cut the graph at DDP's buckets.
        compile_it = partial(torch.compile, self.workload.function, fullgraph=True, dynamic=False)
        self._adopt_if_right(together(compile_it))

    def run_eagerly(self) -> None:
        """Check the function without compiling it, for graphs that record it as it is."""
        self._adopt_if_right(self.workload.function)

    def capture(self) -> None:
        together(self._refuse_rebound_tensors)
        # Measured now, since the function and its graphs may not fit into memory together.
        expected = []
        for example in self.examples:
            expected.append([self._measure(self.function, inputs) for inputs in example.for_checks])
        forget_peak_memory(self.workload.device)
        parameters: list[Any] = [p for p in self.workload.model.parameters() if p.requires_grad]
        inputs = [example.for_capture for example in self.examples]
        record = partial(capture, self.function, parameters, inputs)
        self.graphs += self._run_passes(partial(_with_time_limit, len(inputs), record))
        for graph, example, recorded in zip(self.graphs, self.examples, expected, strict=True):
            either_agrees(
                partial(self._compare_replay, graph, example.for_checks[0], recorded[0]),
                partial(self._compare_replay, graph, example.for_checks[1], recorded[1]),
            )

    def run_reference_beside_graphs(self) -> None:
        """Check that the graphs leave enough memory for inputs of other shapes."""
        self._measure(self.workload.reference, self.examples[0].for_capture)

    def _check_python_state(self) -> None:
        def run(examples: list[Examples]) -> None:
            for example in examples:
                self.workload.reference(example.for_capture)

        # Tuned, because cuDNN keeps its first choice for each shape.
        with convolutions_tuned():
            run(self.examples[:1])  # A module may set itself up in its first call.
            changed = changed_state(self.workload.model, partial(run, self.examples))
        self.rebound_tensors = changed.rebound_tensors
        if changed.numbers:
            raise Mismatch(
                f"each pass changes the Python number {some(changed.numbers, 3)}, which compiled "
                "code and graphs take for a constant; keep it in a buffer, and change that in place"
            )

    def _refuse_rebound_tensors(self) -> None:
        if self.rebound_tensors:
            raise Mismatch(
                f"each pass assigns a new tensor to {some(self.rebound_tensors, 3)}, which a graph "
                "would never update; change it in place, as with `copy_` or `lerp_`"
            )

    def _adopt_if_right(self, function: Function) -> None:
        """Compare a function with the reference at every shape, and build on it from now on."""
        autocast = self.workload.autocast

        def with_autocast(inputs: Any) -> Any:
            with autocast():
                return function(inputs)

        for example in self.examples:
            compare = partial(self._compare_with_reference, with_autocast)
            first, second = example.for_checks
            either_agrees(partial(compare, first), partial(compare, second))
        self.function = with_autocast
        forget_peak_memory(self.workload.device)

    def _compare_with_reference(self, function: Function, inputs: Any) -> None:
        with convolutions_tuned():
            found = self._measure(function, inputs)
        expected = self._measure(self.workload.reference, inputs)
        together(partial(self.check.compare_with_reference, found, expected))

    def _compare_replay(self, graph: Function, inputs: Any, expected: Any) -> None:
        found = self._run_passes(
            partial(_with_time_limit, 1, partial(self.check.measure, graph, inputs))
        )
        together(partial(self.check.compare_replay, found, expected))

    def _measure(self, function: Function, inputs: Any) -> Any:
        return self._run_passes(partial(self.check.measure, function, inputs))

    def _run_passes(self, work: Callable[[], Any]) -> Any:
        return together(work, has_collectives=self.workload.has_collectives)


def _with_time_limit(shapes: int, work: Callable[[], Any]) -> Any:
    fix = "Set ACCELERATE off to train on the plain path."
    with time_limit(CAPTURE_SECONDS * shapes, "Preparing CUDA graphs", fix):
        return work()


@contextmanager
def convolutions_tuned() -> Iterator[None]:
    """Let cuDNN time its algorithms within the block. It remembers its choices afterwards.

    Left on, it would tune again for each new number of RoIs.
    """
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
