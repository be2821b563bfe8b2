"""The work that benchmarks do, as plain NumPy. Peers' environments import this too."""

import os

import numpy as np

WIDTH, HIDDEN = 1024, 4096


class Mlp:
    """1024 -> 4096 -> 1024 in float32, with the same weights in every process."""

    def __init__(self) -> None:
        random = np.random.default_rng(0)
        self.first = random.standard_normal((WIDTH, HIDDEN), np.float32) / 32
        self.second = random.standard_normal((HIDDEN, WIDTH), np.float32) / 64

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return np.maximum(rows @ self.first, 0) @ self.second


def plain_environment() -> dict[str, str]:
    """One BLAS thread, and none of the machine's own BLAS tuning, for every side alike."""
    kept = {name: text for name, text in os.environ.items() if not name.startswith("OPENBLAS_")}
    return kept | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
