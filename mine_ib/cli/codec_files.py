"""The commands' codec files, which hold a codebook without the networks of its model."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mine_ib.cli import run_directory
from mine_ib.compression import codec_fit
from mine_ib.compression.codebook import Codebook
from mine_ib.compression.source import CodeSource
from mine_ib.data import archives
from mine_ib.saving import atomic_io

SIDECAR_SUFFIX = ".codec.npz"


def get_sidecar_path(stream_path: Path) -> Path:
    """The path of a codec that was fitted for the stream at `stream_path`."""
    return stream_path.with_name(stream_path.name + SIDECAR_SUFFIX)


def get_run_codec_path(run: Path) -> Path:
    """The path of the codec of `mine-ib train`, for a run's directory or its model file."""
    is_model_file = run.name == run_directory.MODEL and run.is_file()
    return (run.parent if is_model_file else run) / run_directory.CODEC


def sample_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """As many random rows as `fit_codec` uses, so that no others need to be preprocessed."""
    return frame.sample(min(len(frame), codec_fit.MAX_ROWS), random_state=0)


def write_run_codec(directory: Path, model: Any, x: np.ndarray) -> None:
    """Fit the default codec on the training inputs `x`, if `fit_codec` supports the model."""
    encoder = model.encoder
    is_supported = encoder.has_density and encoder.latent_dim <= codec_fit.MAX_LATENT_DIM
    if is_supported and len(x) >= codec_fit.MIN_SAMPLES:
        # `compress` checks the gap of a model that missed its max_gap.
        codebook = codec_fit.fit_codec(model, x, accept_gap=1.0).codebook
        with atomic_io.write_atomically(directory / run_directory.CODEC) as temporary_path:
            write_codebook(temporary_path, codebook)


def write_codebook(path: Path, codebook: Codebook) -> None:
    np.savez_compressed(path, allow_pickle=False, **codebook.to_arrays())


def read_codebook(path: Path) -> Codebook:
    with archives.open_npz(atomic_io.check_archive(path)) as arrays:
        if "encoder_digest" not in arrays:
            raise ValueError(f"{path} is not a codec from `mine-ib train` or `mine-ib compress`.")
        return Codebook.from_arrays(arrays)


def check_encoder(codebook: Codebook, path: Path, source: CodeSource) -> None:
    if codebook.encoder_digest != source.compute_digest():
        raise ValueError(
            f"The codec in {path} was fitted to another model. Pass the run, and the --beta, that "
            "it was made with."
        )
