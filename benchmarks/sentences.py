"""Writes sentence embeddings of docstring lines from five libraries, labelled with the library.

It needs `pip install transformers`, and downloads sentence-transformers/all-MiniLM-L6-v2.
"""

import importlib.util
import re
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

LIBRARIES = ("numpy", "scipy", "sklearn", "pandas", "matplotlib")
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES_PER_LIBRARY = 500
BATCH_SIZE = 64


def embed_sentences(sentences: list[str]) -> np.ndarray:
    """Return the mean of each sentence's token states, scaled to unit length."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModel.from_pretrained(MODEL)
    order = np.argsort([len(sentence) for sentence in sentences])  # Minimizes the padding.
    batches = []
    for start in range(0, len(order), BATCH_SIZE):
        batch = [sentences[index] for index in order[start : start + BATCH_SIZE]]
        tokens = tokenizer(batch, padding=True, return_tensors="pt")
        with torch.no_grad():
            states = model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
        batches.append(torch.nn.functional.normalize(states.sum(1)).numpy())
    return np.concatenate(batches)[np.argsort(order)]


def main(output_path: str) -> None:
    sentences = []
    for library in LIBRARIES:
        directory = Path(importlib.util.find_spec(library).origin).parent
        text = "".join(
            f.read_text("utf-8") for f in sorted(directory.rglob("*.py")) if "test" not in f.name
        )
        candidates = sorted(set(re.findall(r'"""\s*([A-Z][^\n"]{30,100}\.)\n', text)))
        sentences += (
            np.random.default_rng(0)
            .choice(candidates, SENTENCES_PER_LIBRARY, replace=False)
            .tolist()
        )
    labels = np.repeat(range(len(LIBRARIES)), SENTENCES_PER_LIBRARY)
    np.savez(output_path, x=embed_sentences(sentences), y=labels)


if __name__ == "__main__":
    main(sys.argv[1])
