"""Classify handwritten digits by their nearest neighbour, as a job on a private cluster."""

import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import orchestrator as orc
from orchestrator.kernels import Nearest

KNOWN = 1000  # images whose labels the classifier is given; it is asked about the rest


def classify(cluster, stage=Nearest):
    """How many digits come out right, and of how many."""
    images, labels = load_digits(return_X_y=True)
    images = images.astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        questions, answers = Path(folder, "digits.npy"), Path(folder, "nearest.npz")
        np.save(questions, images[KNOWN:])
        cluster.run(stage.bind(points=images[:KNOWN]), questions, answers).wait()
        with np.load(answers) as nearest:
            guesses = labels[nearest["index"][:, 0]]
    return int((guesses == labels[KNOWN:]).sum()), len(guesses)


if __name__ == "__main__":
    with orc.local() as cluster:
        correct, total = classify(cluster)
    print(f"{correct} of {total} correct")
