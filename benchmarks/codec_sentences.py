"""Recall@10 of compressed sentence embeddings of Banking77, beside faiss's quantizers.

It needs `pip install faiss-cpu transformers`. No method sees a label or a test sentence.
"""

import functools
import itertools
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import pandas as pd

import mine_ib
from experiments import common

NEIGHBOUR_COUNT = 10
FAISS_FACTORIES = {"residual": "RQ{0}x8", "PQ": "PQ{0}np", "OPQ": "OPQ{0},PQ{0}np"}
FAISS_BYTES = (8, 16)
CODEC_BYTES = (16 / 3, 8, 32 / 3, 16)

LATENT_DIM = 160
COMPONENT_COUNT = 512
QUERY_EXPONENT = 0.125
"""Each principal axis is weighted by its variance to this power, since an error changes an inner
product most where the queries vary most. All three were chosen on a fifth of the training set."""


def load_embeddings(directory: Path, cache: Path) -> tuple[np.ndarray, np.ndarray]:
    if not cache.exists():
        from benchmarks.sentences import embed_sentences

        texts = {name: pd.read_csv(directory / f"{name}.csv").text for name in ("train", "test")}
        cache.parent.mkdir(parents=True, exist_ok=True)
        np.savez(cache, **{name: embed_sentences(list(text)) for name, text in texts.items()})
    with np.load(cache) as arrays:
        return arrays["train"], arrays["test"]


def find_neighbours(queries: np.ndarray, database: np.ndarray) -> np.ndarray:
    """The rows with the highest inner product, apart from each query's own."""
    scores = queries @ database.T
    np.fill_diagonal(scores, -np.inf)
    return np.argpartition(-scores, NEIGHBOUR_COUNT, axis=1)[:, :NEIGHBOUR_COUNT]


def compute_recall(queries: np.ndarray, decoded: np.ndarray) -> float:
    """The per cent of true neighbours that are found among `decoded`, scaled to unit length."""
    expected = find_neighbours(queries, queries)
    actual = find_neighbours(queries, decoded / np.linalg.norm(decoded, axis=1, keepdims=True))
    return 100 * np.sum(expected[:, :, None] == actual[:, None]) / expected.size


def fit_projection(training: np.ndarray, is_weighted: bool) -> tuple[np.ndarray, np.ndarray]:
    """The kernels of a linear encoder of centred embeddings, and of its decoder."""
    if not is_weighted:
        return (np.eye(training.shape[1], dtype="float32"),) * 2
    variances, axes = np.linalg.eigh(np.cov(training.T))
    weights = (variances[-LATENT_DIM:] / variances[-1]) ** QUERY_EXPONENT
    kernel = axes[:, -LATENT_DIM:] * weights
    return kernel.astype("float32"), np.linalg.pinv(kernel).astype("float32")


def main() -> None:
    parser = common.make_parser(__doc__, data=False, quick=False)
    parser.add_argument("directory", type=Path, help="contains Banking77's train.csv and test.csv")
    parser.add_argument("--cache", default="runs/banking77.npz", help="stores the embeddings")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments = parser.parse_args()
    results = common.Results("codec_sentences", arguments)
    training, test = load_embeddings(arguments.directory, Path(arguments.cache))
    mean = training.mean(axis=0)

    def run_setting(method: str, size: float, is_weighted: bool, seed: int = 0) -> dict[str, Any]:
        kernel, inverse = fit_projection(training, is_weighted)
        if method == "codec":
            encoder = mine_ib.GaussianEncoder(None, kernel.shape[1], stddev=1.0)
            encoder.build(training.shape)
            encoder.mean_head.set_weights([kernel, -mean @ kernel])
            count = COMPONENT_COUNT if is_weighted else None
            codec = mine_ib.fit_codec(
                encoder, training, max_bytes=size, component_count=count, seed=seed
            )
            messages = codec.compress(test)
            codes = codec.decompress(messages)
            sizes = {
                "bytes": np.mean(list(map(len, messages))),
                "table_bytes": sum(a.nbytes for a in codec.codebook.to_arrays().values()),
            }
        else:
            index = faiss.index_factory(kernel.shape[1], FAISS_FACTORIES[method].format(size))
            index.train((training - mean) @ kernel)
            codes = index.sa_decode(index.sa_encode((test - mean) @ kernel))
            sizes = {
                "bytes": index.sa_code_size(),
                "table_bytes": len(faiss.serialize_index(index)),
            }
        return sizes | {"recall": compute_recall(test, mean + codes @ inverse)}

    run = functools.partial(results.run_experiment, run_setting)
    for seed in arguments.seeds:
        for size in CODEC_BYTES:
            run(method="codec", size=size, is_weighted=True, seed=seed)
    for method, is_weighted, size in itertools.product(FAISS_FACTORIES, (False, True), FAISS_BYTES):
        run(method=method, size=size, is_weighted=is_weighted)
    for size in FAISS_BYTES:
        run(method="codec", size=size, is_weighted=False)


if __name__ == "__main__":
    main()
