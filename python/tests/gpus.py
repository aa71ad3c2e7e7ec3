"""The GPU that test_gpu.py runs on: a real one, or the emulated one.

PyTorch cannot allocate on the emulated GPU. There its CPU tensors pass for CUDA tensors, in place
of the few functions of moekit.torch._cuda, and all else is the code that a real GPU runs.
"""

import contextlib
import ctypes
import os
import weakref

import pytest
import torch
from torch.utils.dlpack import to_dlpack

from moekit import _core
from moekit.torch import _cuda

DLPACK_CUDA = 2


class Gpu:
    """Counts the memory that the core has from `allocate`."""

    def __init__(self, monkeypatch, allocate):
        self.used_bytes = 0

        def counted(gpu, size):
            storage = allocate(gpu, size)
            self._count(size)
            weakref.finalize(storage, self._count, -size)
            return storage

        monkeypatch.setattr(_cuda, "allocate", counted)

    def _count(self, size):
        self.used_bytes += size


class RealGpu(Gpu):
    device = torch.device("cuda", 0)

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch, _cuda.allocate)

    def active(self):
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def other_stream(self):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
        torch.cuda.synchronize()

    def capture(self, body):
        """Returns what `body` does, and a function that replays it. Fails if `body` waits."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = body()
        return result, graph.replay


class EmulatedStorage:
    def __init__(self, call, size):
        self._address = call("Allocate", size)
        weakref.finalize(self, call, "Free", self._address)

    def data_ptr(self):
        return self._address


class EmulatedGpu(Gpu):
    device = torch.device("cpu")

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch, lambda _, size: EmulatedStorage(self._call, size))
        self._library = ctypes.CDLL(_core.__file__)
        self._stream = self._call("NewStream")
        self._capturing = self._queueing = False
        self._adopted = []  # No other array may get their addresses.
        monkeypatch.setattr(_cuda, "current_stream", self._current_stream)
        monkeypatch.setattr(_cuda, "is_capturing", lambda: self._capturing)
        monkeypatch.setattr(_cuda, "wait", self._wait)
        monkeypatch.setattr(_cuda, "export", self._export)

    def _call(self, name, *arguments):
        function = getattr(self._library, f"Emulated{name}")
        function.restype = ctypes.c_size_t
        return function(*map(ctypes.c_size_t, arguments))

    def _export(self, tensor):
        storage = tensor.untyped_storage()
        self._adopted.append(storage)
        self._call("Adopt", storage.data_ptr(), storage.nbytes())
        return as_cuda_capsule(tensor)

    @contextlib.contextmanager
    def _current_stream(self, device):
        yield self._stream
        if not (self._capturing or self._queueing):  # PyTorch's next operation is not queued.
            self._wait(device)

    def _wait(self, device):
        assert self._call("Wait", self._stream) & 0xFF == 0, "waited during a capture"

    @contextlib.contextmanager
    def active(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_cuda, "gpu_of", lambda tensor: self.device)
            yield

    @contextlib.contextmanager
    def other_stream(self):
        first, self._stream = self._stream, self._call("NewStream")
        yield
        self._stream = first

    @contextlib.contextmanager
    def held_back(self):
        """Gives a function whose work waits, on a stream of its own, until the block ends."""
        stream = self._call("NewStream")

        def queue(body):
            first, self._stream, self._queueing = self._stream, stream, True
            result = body()
            self._stream, self._queueing = first, False
            return result

        yield queue
        self._call("Wait", stream)

    def capture(self, body):
        self._call("BeginCapture", self._stream)
        self._capturing = True
        try:
            result = body()
        finally:
            self._capturing = False
            graph = self._call("EndCapture", self._stream)

        def replay():
            self._call("Replay", graph, self._stream)
            self._wait(self.device)

        return result, replay

    def close(self):
        self._call("Disown")


def as_cuda_capsule(tensor):
    """A DLPack capsule of a CPU tensor that says that it is on the first GPU."""
    capsule = to_dlpack(tensor)
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    # A DLTensor starts with its address, and then the kind of its device.
    ctypes.c_int32.from_address(unwrap(capsule, b"dltensor") + 8).value = DLPACK_CUDA
    return capsule


def is_emulated():
    return hasattr(ctypes.CDLL(_core.__file__), "EmulatedAdopt")


def has_real_gpu():
    """MOE_TEST_BACKEND=cuda says that there must be one."""
    if os.environ.get("MOE_TEST_BACKEND") == "cuda":
        return True
    if is_emulated() or not torch.cuda.is_available():
        return False
    try:
        _core.Layer.create(
            '{"d_model": 1, "router": {"top_k": 1}, "experts": {"count": 1, "hidden": 1},'
            ' "backend": {"type": "cuda"}}',
            {},
        )
    except ValueError:
        return False
    return True
