"""Federated averaging on scikit-learn's digits, split over four workers.

    python examples/federated.py            # on a private cluster
    python examples/federated.py FILE       # on the cluster of a cluster.json

Each worker trains on its own share of the images, and only weights leave it.
"""

import sys

import numpy as np

import orchestrator as orc

WORKERS = 4
ROUNDS = 20
TRAINING_IMAGES = 1500


def digits() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return images / 16, labels


def first_weights() -> dict[str, np.ndarray]:
    return {"w": np.zeros((64, 10)), "b": np.zeros(10)}


@orc.stage
class Train:
    """Softmax regression on this node's share of the data."""

    def __init__(self, share: int | None = None) -> None:
        share = orc.node().rank if share is None else share
        images, labels = digits()
        edges = [0, 200, 500, 1000, TRAINING_IMAGES]  # unequal, so that the weighting matters
        mine = slice(edges[share], edges[share + 1])
        self.images, self.targets = images[mine], np.eye(10)[labels[mine]]

    def __call__(self, weights: dict[str, np.ndarray]) -> dict[str, object]:
        w, b = weights["w"].copy(), weights["b"].copy()
        for _ in range(10):
            logits = self.images @ w + b
            odds = np.exp(logits - logits.max(axis=1, keepdims=True))
            error = (odds / odds.sum(axis=1, keepdims=True) - self.targets) / len(self.images)
            w -= self.images.T @ error
            b -= error.sum(axis=0)
        return {"weights": {"w": w, "b": b}, "samples": len(self.images)}


def in_one_process(rounds: int = ROUNDS) -> dict[str, np.ndarray]:
    """The same training with no cluster, to compare with."""
    weights, trainers = first_weights(), [Train(share) for share in range(WORKERS)]
    for _ in range(rounds):
        updates = [train(weights) for train in trainers]
        samples = [update["samples"] for update in updates]
        weights = {
            name: np.average([u["weights"][name] for u in updates], axis=0, weights=samples)
            for name in weights
        }
    return weights


def main() -> None:
    with orc.connect(sys.argv[1]) if sys.argv[1:] else orc.local(1, workers=WORKERS) as cluster:
        job = cluster.federate(Train, first_weights(), rounds=ROUNDS, quorum=3, window="60s")
        report = job.wait()
    for note in report.notes:
        print(note)
    images, labels = (each[TRAINING_IMAGES:] for each in digits())
    guesses = (images @ report.weights["w"] + report.weights["b"]).argmax(axis=1)
    reference = in_one_process()
    gap = max(np.abs(report.weights[name] - reference[name]).max() for name in reference)
    print(f"{(guesses == labels).sum()} of {len(labels)} unseen digits correct")
    print(f"Largest difference from a single process: {gap:.1e}")


if __name__ == "__main__":
    main()
