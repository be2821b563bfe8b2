"""Train a digit classifier whose sparse half is on CPUs, and whose dense half is on a GPU if any.

An image is a bag of ids, one for each inked pixel and its shade. Each trainer process has a share
of the images and an embedding table of its own. It pools embeddings, sends them to the one `Dense`
stage, and applies the gradient that comes back. The cluster stops when every trainer has finished.
"""

import argparse
import functools
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import orchestrator as orc
from orchestrator.kernels import EmbeddingBag

PIXELS, SHADES, CLASSES = 64, 4, 10
WIDTH, HIDDEN = 32, 64
MICRO_BATCH = 32
RATE = 0.1
TRAINING = 1500  # images; the rest are held out


def initial(seed, *shape):
    return np.random.default_rng(seed).normal(0, 0.1, shape).astype(np.float32)


@orc.stage(device="any", instances=1)  # one instance, because it holds the dense weights
class Dense:
    def __init__(self):
        self.xp = orc.device().xp
        self.inner = self.xp.asarray(initial(1, WIDTH, HIDDEN))
        self.outer = self.xp.asarray(initial(2, HIDDEN, CLASSES))

    def __call__(self, item):
        """With labels, take a step of training. Without, predict them."""
        xp, pooled = self.xp, item["pooled"]
        hidden = xp.tanh(pooled @ self.inner)
        scores = hidden @ self.outer
        if "labels" not in item:
            return {"labels": scores.argmax(axis=1)}
        scores = scores - scores.max(axis=1, keepdims=True)
        log_chances = scores - xp.log(xp.exp(scores).sum(axis=1, keepdims=True))
        wanted = item["labels"][:, None] == xp.arange(CLASSES)

        d_scores = (xp.exp(log_chances) - wanted) / len(pooled)
        d_hidden = d_scores @ self.outer.T * (1 - hidden * hidden)
        d_pooled = d_hidden @ self.inner.T
        self.outer -= RATE * (hidden.T @ d_scores)
        self.inner -= RATE * (pooled.T @ d_hidden)
        return {"loss": -(log_chances * wanted).sum() / len(pooled), "gradient": d_pooled}


def load_bags():
    from sklearn.datasets import load_digits  # slow to import, and only this process needs it

    images, labels = load_digits(return_X_y=True)
    rows, pixels = np.nonzero(images)
    shades = (images[rows, pixels].astype(int) - 1) * SHADES // 16
    offsets = np.searchsorted(rows, np.arange(len(images) + 1))
    return orc.Ragged(pixels * SHADES + shades, offsets), labels


def train(rank, *, cluster_file, bags, labels, trainers, epochs, in_flight):
    """One trainer. Returns the loss of each of its micro-batches, and its held-out accuracy."""
    table = initial(0, PIXELS * SHADES, WIDTH)
    embed = EmbeddingBag(table)
    pending, losses = deque(), []

    def apply_oldest():
        batch, future = pending.popleft()
        reply = future.result()
        gradient = embed.gradient(batch, reply["gradient"])
        table[gradient.rows] -= RATE * gradient.values
        losses.append(float(reply["loss"]))

    with orc.connect(cluster_file, name=f"trainer-{rank}") as cluster:
        for start in list(range(0, TRAINING, MICRO_BATCH))[rank::trainers] * epochs:
            rows = slice(start, min(start + MICRO_BATCH, TRAINING))
            item = {"pooled": embed(bags[rows]), "labels": labels[rows]}
            pending.append((bags[rows], cluster.submit("Dense", item)))
            if len(pending) == in_flight:
                apply_oldest()
        while pending:
            apply_oldest()
        guesses = cluster.call("Dense", {"pooled": embed(bags[TRAINING:])})["labels"]
        cluster.finish()
    return losses, float(np.mean(guesses == labels[TRAINING:]))


def run(trainers, epochs, in_flight):
    """Start a cluster, train on it, and wait for it to stop by itself."""
    bags, labels = load_bags()
    with tempfile.TemporaryDirectory() as state:
        cluster_file = Path(state, "cluster.json")
        flags = ["--state-dir", state, "--port", "0", "--manage-port", "0", f"--fan-in={trainers}"]
        head = subprocess.Popen([sys.executable, "-m", "orchestrator", "launch", *flags])
        try:
            while not cluster_file.exists() and head.poll() is None:
                time.sleep(0.05)
            with orc.connect(cluster_file) as cluster:
                cluster.deploy(Dense)
            data = {"cluster_file": cluster_file, "bags": bags, "labels": labels}
            trainer = functools.partial(
                train, **data, trainers=trainers, epochs=epochs, in_flight=in_flight
            )
            with ProcessPoolExecutor(trainers, multiprocessing.get_context("spawn")) as pool:
                results = list(pool.map(trainer, range(trainers)))
            if head.wait(timeout=60):
                sys.exit(f"The cluster exited with code {head.returncode}.")
        finally:
            head.terminate()
            head.wait()
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--in-flight", type=int, default=2, help="micro-batches for each trainer")
    options = vars(parser.parse_args())
    if min(options.values()) < 1 or options["trainers"] > TRAINING // MICRO_BATCH:
        parser.error(f"Counts start at 1, and trainers go up to {TRAINING // MICRO_BATCH}.")
    for rank, (losses, accuracy) in enumerate(run(**options)):
        print(
            f"trainer-{rank}: loss {losses[0]:.3f} -> {losses[-1]:.3f}, "
            f"{accuracy:.1%} of held-out digits correct"
        )
    print("The cluster stopped by fan-in.")


if __name__ == "__main__":
    main()
