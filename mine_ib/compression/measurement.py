"""The real size and the task performance of a model's compressed codes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mine_ib.compression.codebook import CodeBatch
from mine_ib.compression.codec_fit import fit_codec
from mine_ib.compression.source import CodeSource, merge_batches
from mine_ib.data import batching
from mine_ib.evaluation.relevance import BATCH_SIZE, TaskEvaluator
from mine_ib.fairness.splits import unpack_labels
from mine_ib.models.information_bottleneck import InformationBottleneck
from mine_ib.utils.tensors import Nest, to_numpy


def evaluate_codec(model: Any, training_x: Any, x: Any, y: Nest = None) -> dict[str, Any]:
    """Fit the default codec on `training_x`, and measure it on the held-out `x` and `y`.

    Either input may be a finite, batched dataset, which yields its own labels.

    Returns:
        "bytes", the mean size of a sample in the chunks of a stream, and "message_bytes", that of a
        lone message. With labels, a compiled `InformationBottleneck` adds the "task_loss" of the
        decompressed codes and each of its metrics.
    """
    # Only aggregates leave this function, so a model that missed its max_gap is measured too.
    codebook = fit_codec(model, training_x, accept_gap=1.0).codebook
    source = CodeSource.from_model(model)
    encode_batch = source.make_batch_encoder(0, accept_gap=1.0)
    has_task = isinstance(model, InformationBottleneck) and model.compiled
    evaluator = TaskEvaluator(model) if has_task else None
    sizes: list[int] = []

    def iterate_codes() -> Iterator[CodeBatch]:
        for inputs, labels in batching.iterate_batches(source.prepare_inputs(x), y, BATCH_SIZE):
            batch = encode_batch(inputs)
            messages = codebook.pack_messages(batch)
            sizes.extend(map(len, messages))
            if evaluator and labels is not None:
                decoded = codebook.unpack_codes(messages)
                codes = np.zeros_like(batch.codes)  # The labels have this batch's padding.
                codes[batch.mask] = decoded[decoded.any(-1)] if codebook.mask_coder else decoded
                evaluator.add_batch(codes, unpack_labels(labels)[0])
            yield batch

    chunks = (c for batch in merge_batches(iterate_codes()) for c in codebook.pack_chunks(batch))
    stream_size = sum(len(payload) for _, payload in chunks)
    if not sizes:
        raise ValueError("`x` has no rows.")
    result = {"bytes": stream_size / len(sizes), "message_bytes": sum(sizes) / len(sizes)}
    if evaluator and evaluator.sample_count:
        metrics = {} if evaluator.metrics is None else to_numpy(evaluator.metrics.result())
        result["task_loss"] = evaluator.total_loss / evaluator.sample_count
        result |= {name: value.tolist() for name, value in metrics.items()}
    return result
