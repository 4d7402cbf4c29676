"""Compiles a function and captures it in CUDA graphs, as far as each proves itself.

Every stage runs on all ranks together, and counts as failed on all if it fails on one.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from detbench.acceleration.graphs import Function, capture
from detbench.acceleration.state import changed_state
from detbench.acceleration.together import Failed, either_agrees, together
from detbench.errors import Mismatch, some
from detbench.norms.state import buffers_kept
from detbench.ops.kernels.check import check_kernels
from detbench.runtime.device import forget_peak_memory
from detbench.runtime.time_limit import time_limit

CAPTURE_SECONDS = 120.0  # for each shape; compiling is over by then


@dataclass(frozen=True)
class AccelerationOptions:
    compile: bool
    capture: bool

    def __bool__(self) -> bool:
        return self.compile or self.capture

    def __str__(self) -> str:
        if self.compile:
            return "compiled and in CUDA graphs" if self.capture else "compiled"
        return "in CUDA graphs" if self.capture else "plain"


PLAIN = AccelerationOptions(compile=False, capture=False)


class Workload(NamedTuple):
    function: Function  # of fixed shapes
    reference: Function  # computes the same in the plain way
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


class Failure(NamedTuple):
    stage: str  # such as "compiling"
    reason: str
    out_of_memory: bool = False


class ShapeDispatcher:
    """Holds an accelerated function for each shape of input that was prepared."""

    def __init__(self, options: AccelerationOptions = PLAIN) -> None:
        self.options = options
        self._functions: dict[tuple[torch.Size, ...], Function] = {}

    def add(self, example: Any, function: Function) -> None:
        self._functions[_shapes(example)] = function

    def find(self, inputs: Any) -> Function | None:
        return self._functions.get(_shapes(inputs))

    def release(self) -> None:
        """Free the graphs. While one with NCCL calls lives, destroying the group would hang."""
        if self._functions:
            self._functions.clear()
            gc.collect()


def accelerate(
    workload: Workload,
    examples: list[Examples],
    options: AccelerationOptions,
    check: SelfCheck,
    *,
    reference_runs_too: bool,
    on_failure: Callable[[Failure], None],
) -> ShapeDispatcher:
    """Go as far as the options ask, and leave out only what fails. The model's state is kept.

    Args:
        reference_runs_too: some inputs will have other shapes, so the graphs must leave the
            reference enough memory.
        on_failure: is told of each failure, and may raise instead of letting this step down.
    """
    largest_first = sorted(examples, key=lambda x: -sum(t.nbytes for t in x.for_capture))
    stages = _Stages(workload, largest_first, check)

    def passes(name: str, stage: Callable[[], None]) -> bool:
        with buffers_kept(workload.model):
            failure = _failure_of(name, stage)
        if failure:
            stages.graphs.clear()
            forget_peak_memory(workload.device)
            on_failure(failure)
        return failure is None

    # The kernels go first and by themselves: a rank without a compiler then fails before any
    # other has entered SyncBN's collective calls.
    if not passes("the kernels", stages.check_kernels):
        return ShapeDispatcher()
    if not passes("the model", stages.check_python_state):
        return ShapeDispatcher()
    if options.compile and not passes("compiling", stages.compile):
        options = replace(options, compile=False)
    if options.capture and not options.compile and not passes("fixed shapes", stages.run_eagerly):
        return ShapeDispatcher()
    if options.capture and not passes("CUDA graphs", stages.capture):
        options = replace(options, capture=False)
    needs_room = options.capture and reference_runs_too
    if needs_room and not passes("CUDA graphs", stages.run_reference_beside_graphs):
        options = replace(options, capture=False)

    dispatcher = ShapeDispatcher(options)
    if options:
        functions = stages.graphs or [stages.function] * len(examples)
        for own, function in zip(largest_first, functions, strict=True):
            dispatcher.add(own.for_capture, function)
    return dispatcher


class _Stages:
    """Each stage builds on those that passed before it, and raises if it fails."""

    def __init__(self, workload: Workload, examples: list[Examples], check: SelfCheck) -> None:
        self.workload = workload
        self.examples = examples
        self.check = check
        self.function = workload.reference  # the last one that proved itself
        self.graphs: list[Function] = []
        self.rebound_tensors: list[str] = []

    def check_kernels(self) -> None:
        together(partial(check_kernels, self.workload.device, training=True))

    def check_python_state(self) -> None:
        self._run_passes(self._check_python_state)

    def compile(self) -> None:
        torch._dynamo.config.optimize_ddp = False  # It would cut the graph at DDP's buckets.
        compile_it = partial(torch.compile, self.workload.function, fullgraph=True, dynamic=False)
        self._prove(together(compile_it))

    def run_eagerly(self) -> None:
        self._prove(self.workload.function)

    def capture(self) -> None:
        together(self._refuse_rebound_tensors)
        # Measured now, since the function and its graphs may not fit into memory together.
        expected = [
            [self._measure(self.function, inputs) for inputs in own.for_checks]
            for own in self.examples
        ]
        forget_peak_memory(self.workload.device)
        parameters: list[Any] = [x for x in self.workload.model.parameters() if x.requires_grad]
        inputs = [own.for_capture for own in self.examples]
        record = partial(capture, self.function, parameters, inputs)
        self.graphs += self._run_passes(partial(_in_time, len(inputs), record))
        for graph, own, recorded in zip(self.graphs, self.examples, expected, strict=True):
            pairs = zip(own.for_checks, recorded, strict=True)
            either_agrees(*(partial(self._compare_replay, graph, *pair) for pair in pairs))

    def run_reference_beside_graphs(self) -> None:
        self._measure(self.workload.reference, self.examples[0].for_capture)

    def _check_python_state(self) -> None:
        def run(examples: list[Examples]) -> None:
            for own in examples:
                self.workload.reference(own.for_capture)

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

    def _prove(self, function: Function) -> None:
        def with_autocast(inputs: Any) -> Any:
            with autocast():
                return function(inputs)

        autocast = self.workload.autocast
        for own in self.examples:
            compare = partial(self._compare_with_reference, with_autocast)
            either_agrees(*(partial(compare, inputs) for inputs in own.for_checks))
        self.function = with_autocast
        forget_peak_memory(self.workload.device)

    def _compare_with_reference(self, function: Function, inputs: Any) -> None:
        with convolutions_tuned():
            found = self._measure(function, inputs)
        expected = self._measure(self.workload.reference, inputs)
        together(partial(self.check.compare_with_reference, found, expected))

    def _compare_replay(self, graph: Function, inputs: Any, expected: Any) -> None:
        found = self._run_passes(partial(_in_time, 1, partial(self.check.measure, graph, inputs)))
        together(partial(self.check.compare_replay, found, expected))

    def _measure(self, function: Function, inputs: Any) -> Any:
        return self._run_passes(partial(self.check.measure, function, inputs))

    def _run_passes(self, work: Callable[[], Any]) -> Any:
        return together(work, has_collectives=self.workload.has_collectives)


def _in_time(shapes: int, work: Callable[[], Any]) -> Any:
    fix = "Set ACCELERATE off to train in the plain way."
    with time_limit(CAPTURE_SECONDS * shapes, "Preparing CUDA graphs", fix):
        return work()


def _failure_of(name: str, stage: Callable[[], None]) -> Failure | None:
    try:
        stage()
    except Failed as failed:
        return Failure(name, str(failed), failed.out_of_memory)
    return None


def _shapes(inputs: Any) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in inputs)


@contextmanager
def convolutions_tuned() -> Iterator[None]:
    """cuDNN remembers its choices. Left on, it would tune again for each new number of RoIs."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
