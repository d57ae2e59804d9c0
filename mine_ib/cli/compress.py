"""`mine-ib compress` and `mine-ib decompress`, which stream a file through a run's codec."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import softmax

from mine_ib.cli import codec_files, outputs, predict, stored_formats
from mine_ib.compression.codebook import Codebook
from mine_ib.compression.codec import Codec
from mine_ib.compression.codec_fit import fit_codec
from mine_ib.compression.source import CodeSource
from mine_ib.compression.stream_format import StreamReader
from mine_ib.data import batching
from mine_ib.models.bottleneck_model import INFERENCE_BATCH_SIZE
from mine_ib.tabular import description
from mine_ib.tabular.base_estimator import TableEstimator
from mine_ib.utils.tensors import to_numpy


def run_compress(arguments: argparse.Namespace) -> None:
    outputs.check_output_files(arguments)
    needs_fit = arguments.fit is not None or arguments.max_bytes is not None
    if arguments.codec and needs_fit:
        raise ValueError("--codec reuses a codec, and --fit and --max-bytes fit a new one.")
    predictor = stored_formats.load_predictor(Path(arguments.run), arguments.beta)
    source = CodeSource.from_model(predictor.model_)
    codec_path = Path(arguments.codec or codec_files.get_run_codec_path(Path(arguments.run)))
    needs_fit |= not (arguments.codec or codec_path.exists())
    if needs_fit:
        codec_path = codec_files.get_sidecar_path(Path(arguments.out))
        outputs.check_output_file(codec_path, arguments)
        codebook = _fit_codebook(arguments, predictor)
    else:
        codebook = codec_files.read_codebook(codec_path)
        codec_files.check_encoder(codebook, codec_path, source)

    with contextlib.ExitStack() as stack:  # The codec is moved into place first.
        path = stack.enter_context(outputs.write_output_file(arguments.out, arguments))
        with path.open("wb") as file:
            batches = _read_batches(Path(arguments.file), arguments, predictor)
            row_count = Codec(codebook, source).write_stream(
                batches, file, seed=arguments.seed, accept_gap=arguments.accept_gap
            )
        if not row_count:
            raise ValueError(f"{arguments.file} has no rows.")
        size = path.stat().st_size
        if needs_fit:
            path = stack.enter_context(outputs.write_output_file(str(codec_path), arguments))
            codec_files.write_codebook(path, codebook)
    bits = 8 * size / row_count
    print(f"Wrote {row_count:,} rows to {arguments.out}: {size:,} bytes, {bits:.1f} bits a row.")
    if needs_fit:
        fitted_file = arguments.fit or arguments.file
        print(f"Fitted a codec on {fitted_file}. Keep {codec_path}, which decompress needs.")


def _fit_codebook(arguments: argparse.Namespace, predictor: stored_formats.Predictor) -> Codebook:
    path = Path(arguments.fit or arguments.file)
    if predictor.model_.hiding and path.samefile(arguments.file):
        raise ValueError(
            "This model hides an attribute, and its certificate covers one code of each row. A "
            "codec that is fitted on the input would hold a second. Pass other rows, such as the "
            "training data, as --fit FILE."
        )
    return fit_codec(
        predictor.model_,
        _read_batches(path, arguments, predictor),
        max_bytes=arguments.max_bytes,
        accept_gap=arguments.accept_gap,
    ).codebook


def _read_batches(
    path: Path, arguments: argparse.Namespace, predictor: stored_formats.Predictor
) -> Iterator[tuple[np.ndarray]]:
    """Yield the inputs of the predictor's Keras model."""
    for x, _ in predict.read_chunks(path, arguments, predictor):
        if isinstance(predictor, TableEstimator):
            x = predictor.inputs_(predictor.align_columns(x))
        for inputs, _ in batching.iterate_batches(x, None, INFERENCE_BATCH_SIZE):
            yield (inputs,)


def run_decompress(arguments: argparse.Namespace) -> None:
    outputs.check_output_files(arguments)
    with Path(arguments.file).open("rb") as file:
        reader = StreamReader(file)
        predictor = stored_formats.load_predictor(Path(arguments.run), arguments.beta)
        codebook = _find_codebook(arguments, reader.digest, CodeSource.from_model(predictor.model_))

        def tabulate_chunks() -> Iterator[pd.DataFrame]:
            for sample_count, payload in reader:
                codes = codebook.unpack_codes([payload], sample_count)
                for batch, _ in batching.iterate_batches(codes, None, INFERENCE_BATCH_SIZE):
                    is_raw = arguments.codes
                    yield (
                        predict.tabulate_codes(batch) if is_raw else _decode_codes(predictor, batch)
                    )

        row_count = outputs.write_csv_chunks(tabulate_chunks(), arguments)
    print(f"Wrote {row_count:,} rows to {arguments.out}, from decompressed codes.")


def _find_codebook(arguments: argparse.Namespace, digest: bytes, source: CodeSource) -> Codebook:
    """Return the codebook with this digest: from --codec, the run, or the input's sidecar."""
    sidecar_path = codec_files.get_sidecar_path(Path(arguments.file))
    defaults = filter(
        Path.exists, (codec_files.get_run_codec_path(Path(arguments.run)), sidecar_path)
    )
    for path in [Path(arguments.codec)] if arguments.codec else defaults:
        codebook = codec_files.read_codebook(path)
        if codebook.digest == digest:
            codec_files.check_encoder(codebook, path, source)
            return codebook
    raise ValueError(
        f"{arguments.file} comes from another codec, with the digest {digest.hex()}. Pass the run "
        f"that compressed it, and as --codec the file {sidecar_path.name} if one was written."
    )


def _decode_codes(predictor: stored_formats.Predictor, codes: np.ndarray) -> pd.DataFrame:
    """The table of `mine-ib predict` for these codes."""
    scores = to_numpy(predictor.model_.decode(codes)).astype(float)
    if (classes := getattr(predictor, "classes_", None)) is not None:
        return predict.tabulate_probabilities(softmax(scores, axis=1), classes)
    backbone = description.find_backbone(predictor.model_)
    is_non_negative = backbone is not None and backbone.is_non_negative
    return predict.tabulate_predictions(scores[:, 0].clip(0 if is_non_negative else None))
