"""Writes types.gguf: random blocks of each of ggml's types, beside the `gguf` package's values.

Usage: make_types.py OUT.gguf
"""

import sys

import gguf
import numpy as np

TYPES = ("Q4_0", "Q8_0", "IQ4_NL", "MXFP4", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS")


def random_rows(kind: gguf.GGMLQuantizationType, rng: np.random.Generator) -> np.ndarray:
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    # The format's last block is then a short one.
    blocks = 3 if weights == 256 else 11
    while True:
        rows = rng.integers(0, 256, (2, blocks, size), np.uint8)
        if kind.name == "MXFP4":
            rows[0, :3, 0] = 0, 1, 2  # The first two are subnormal.
        rows = rows.reshape(2, -1)
        with np.errstate(all="ignore"):
            if np.isfinite(gguf.dequantize(rows, kind)).all():
                return rows


def main(path: str) -> None:
    rng = np.random.default_rng(0)
    file = gguf.GGUFWriter(path, "none")
    file.add_array("strings", ["a", "bc"])
    file.add_array("numbers", [1, 2, 3])
    file.add_float64("fraction", 0.25)
    file.add_int8("negative", -3)
    for name in TYPES:
        kind = gguf.GGMLQuantizationType[name]
        rows = random_rows(kind, rng)
        file.add_tensor(name, rows, raw_dtype=kind)
        file.add_tensor(f"{name}.values", gguf.dequantize(rows, kind))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


if __name__ == "__main__":
    main(sys.argv[1])
