"""Runs graphs that the small models lack on ggml's scheduler, and saves their results.

Usage: graphs.py FOLDER_OF_LIBRARIES OUT.npz
It loads ggml privately, as Python's bindings of llama.cpp do.
"""

import ctypes
import os
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np

F32, Q8_0, I32, WEIGHTS = 0, 8, 26, 1
WIDTH, EXPERTS, SLOTS, TOKENS = 64, 4, 2, 5


class Setup(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_size_t), ("memory", ctypes.c_void_p), ("empty", ctypes.c_bool))


class Ggml:
    """Calls ggml_NAME, with every number as wide as a pointer."""

    def __init__(self, folder: str) -> None:
        self.library = ctypes.CDLL(str(Path(folder, "libggml.so")))

    def __getattr__(self, name: str) -> Any:
        function = getattr(self.library, f"ggml_{name}")
        function.restype = ctypes.c_int64
        return lambda *args: function(*(ctypes.c_int64(a) if type(a) is int else a for a in args))


def main(folder: str, out: str) -> None:
    g, rng = Ggml(folder), np.random.default_rng(0)
    if "GGML_BACKEND_PATH" in os.environ:
        g.backend_load_all()
    cpu = g.backend_dev_by_name(b"CPU")
    ours = g.backend_dev_by_name(b"moekit")
    weights, inputs, c = (g.init(Setup(1 << 20, None, True)) for _ in range(3))
    values: dict[int, np.ndarray] = {}

    def tensor(context: int, kind: int, array: np.ndarray) -> int:
        node = g.new_tensor_3d(context, kind, *(*array.shape[::-1], 1)[:3])
        values[node] = (
            gguf.quantize(array, gguf.GGMLQuantizationType(kind)) if kind == Q8_0 else array
        )
        return node

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    merged = tensor(weights, Q8_0, normal(EXPERTS, 2 * WIDTH, WIDTH) / 8)
    down = tensor(weights, Q8_0, normal(EXPERTS, 70, WIDTH))
    gate, up, dense = (tensor(weights, F32, normal(WIDTH, WIDTH) / 8) for _ in range(3))
    x = tensor(inputs, F32, normal(TOKENS, 1, WIDTH))
    each = tensor(inputs, F32, normal(TOKENS, SLOTS, WIDTH))
    ids = tensor(
        inputs, I32, np.array([rng.permutation(EXPERTS)[:SLOTS] for _ in range(TOKENS)], np.int32)
    )

    both = g.mul_mat_id(c, merged, x, ids)
    row = 8 * WIDTH
    halves = [
        g.view_3d(c, both, WIDTH, SLOTS, TOKENS, row, row * SLOTS, at) for at in (0, row // 2)
    ]
    shared = g.geglu_split(c, g.mul_mat(c, gate, x), g.mul_mat(c, up, x))
    results = {
        "merged": g.mul_mat_id(c, down, g.swiglu_split(c, *halves), ids),
        "dense": g.mul_mat(c, dense, g.reglu_split(c, g.mul_mat(c, gate, x), g.mul_mat(c, up, x))),
        "read_twice": g.add(c, g.mul_mat(c, dense, shared), shared),
        "for_each_slot": g.mul_mat_id(c, down, each, ids),
        "permuted": g.mul_mat(c, dense, g.permute(c, each, 0, 2, 1, 3)),
        "read_back": g.get_rows(c, down, g.view_2d(c, ids, 1, EXPERTS, 4, 0)),
    }

    for context, device in ((weights, ours or cpu), (inputs, cpu)):
        buffer = g.backend_alloc_ctx_tensors_from_buft(context, g.backend_dev_buffer_type(device))
        if context == weights:
            g.backend_buffer_set_usage(buffer, WEIGHTS)
    for node, array in values.items():
        # One tensor is written in two pieces.
        cut = 100 if node == down else 0
        g.backend_tensor_set(node, array.ctypes.data, 0, cut)
        g.backend_tensor_set(node, array.ctypes.data + cut, cut, array.nbytes - cut)
    graph = g.new_graph(c)
    for node in results.values():
        g.set_output(node)
        g.build_forward_expand(graph, node)
    backends = [g.backend_dev_init(device, None) for device in (ours, cpu) if device]
    listed = (ctypes.c_int64 * 2)(*backends)
    scheduler = g.backend_sched_new(listed, None, len(backends), 2048, 0, 0)
    g.backend_sched_graph_compute(scheduler, graph)
    arrays = {name: np.empty(g.nelements(node), np.float32) for name, node in results.items()}
    for name, array in arrays.items():
        g.backend_tensor_get(results[name], array.ctypes.data, 0, array.nbytes)
    np.savez(out, **arrays)
    g.backend_free(backends[0])


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
