"""Embed each line of a text file with all-MiniLM-L6-v2, as 384 floats of unit length.

    pip install huggingface_hub onnxruntime 'tokenizers>=1'
    orchestrator run examples/embed.py:Embed lines.txt vectors.npy

The tokenizer keeps a line's first 128 tokens.

Each worker downloads the model once. To use a folder that holds `tokenizer.json` and
`onnx/model.onnx` instead, add `--bind model=/path/to/folder`.
"""

from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import orchestrator as orc


def model_file(model, name):
    return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)


@orc.stage(batch=32)
class Embed:
    def __init__(self, model="Xenova/all-MiniLM-L6-v2"):
        self.tokenizer = Tokenizer.from_file(model_file(model, "tokenizer.json")).compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # each instance holds one CPU slot
        self.session = onnxruntime.InferenceSession(model_file(model, "onnx/model.onnx"), options)

    def __call__(self, lines):
        encoded = [self.tokenizer.encode(line, padding=None).ids for line in lines]
        lengths = np.array([len(each) for each in encoded])
        mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
        ids = np.zeros_like(mask)
        ids[mask == 1] = np.concatenate(encoded)
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        [tokens] = self.session.run(["last_hidden_state"], feed)
        sums = np.einsum("ltd,lt->ld", tokens, mask.astype(np.float32))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)
