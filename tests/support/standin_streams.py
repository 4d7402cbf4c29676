"""The stand-in GPU's streams. All work is done at once, but its order is checked.

Each stream counts its operations, and knows up to which count it has waited for the others.
"""

from collections import Counter
from contextlib import contextmanager
from weakref import WeakKeyDictionary, finalize


class Race(RuntimeError):
    """On a real GPU, the result would depend on timing."""


class Stream:
    def __init__(self, *_):
        self.done = Counter()  # for each stream, its operations that precede this one's next

    def wait_stream(self, other):
        self.done |= other.done


class Streams:
    def __init__(self):
        self.default = Stream()
        self.current = self.default
        self._finished = Counter()  # what the host has waited for
        self._writes = WeakKeyDictionary()  # storage: its last stream, and the count there
        self._uploads = WeakKeyDictionary()  # storage: each stream's count at its last use of it
        self._uses_of_freed = Counter()  # the same, over all uploads that have been freed

    @contextmanager
    def using(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def synchronize(self, stream=None):
        """Let the host wait for a stream or, by default, for all."""
        streams = [stream] if stream else {own for own, _ in self._writes.values()}
        for own in streams:
            self._finished |= own.done

    def read(self, tensor):
        storage = tensor.untyped_storage()
        stream, count = self._writes.get(storage, (self.current, 0))
        if count > max(self.current.done[stream], self._finished[stream]):
            raise Race("a stream uses a tensor without waiting for the stream that wrote it")
        if storage in self._uploads:
            self._uploads[storage][self.current] = self.current.done[self.current] + 1

    def write(self, tensor, *, upload=False):
        self.current.done[self.current] += 1
        storage = tensor.untyped_storage()
        self._writes[storage] = self.current, self.current.done[self.current]
        if upload and self.current is not self.default:
            if self._uses_of_freed - (self.current.done | self._finished):
                raise Race("an upload may take memory that another stream is still using")
            uses = self._uploads[storage] = Counter()
            finalize(storage, self._uses_of_freed.__ior__, uses)
