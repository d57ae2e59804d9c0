"""Lossless coding of the mask of a per-position code, such as a sequence's length."""

import dataclasses
import functools
import math

import numpy as np

from mine_ib.compression import entropy_coder
from mine_ib.compression.entropy_coder import TOKEN_COUNT, RangeDecoder, RangeEncoder

PRIOR_COUNT = 1 / TOKEN_COUNT
"""Added to each token's count, so that all unseen tokens together count as one sample."""


def _describe_mask(mask: np.ndarray) -> tuple[list[int], list[int]]:
    """Return the header of `mask`, and the gaps between the indices at which its value flips.

    The header is the shape without trailing padding, the number of flips, and the first one's
    index. The value before the first position counts as unmasked.
    """
    shape = [int(indices.max(initial=-1)) + 1 for indices in np.nonzero(mask)]
    flips = np.flatnonzero(np.diff(mask[tuple(map(slice, shape))].ravel(), prepend=True))
    return [*shape, len(flips), int(flips[0]) if len(flips) else 0], np.diff(flips).tolist()


@dataclasses.dataclass(frozen=True, eq=False)
class MaskCoder:
    """Codes each integer of a mask's description as its difference from the training median.

    Attributes:
        min_shape: The shape of the positions to which decoded codes are padded.
        medians: One for each field of the header, and one for the gaps.
        mask_frequencies: The table of each of those.
    """

    min_shape: np.ndarray
    medians: np.ndarray
    mask_frequencies: np.ndarray

    @classmethod
    def from_masks(cls, masks: np.ndarray, min_shape: np.ndarray) -> MaskCoder:
        headers, gaps = zip(*map(_describe_mask, masks), strict=True)
        fields = [*np.transpose(headers), np.concatenate(gaps)]
        medians = np.array([np.median(field) if len(field) else 0 for field in fields], np.int32)
        counts = [
            np.bincount(
                entropy_coder.to_tokens(entropy_coder.to_zigzag(field - median)), None, TOKEN_COUNT
            )
            for field, median in zip(fields, medians, strict=True)
        ]
        frequencies = entropy_coder.to_frequencies(np.array(counts) + PRIOR_COUNT)
        return cls(min_shape.astype(np.int32), medians, frequencies)

    @functools.cached_property
    def _weights(self) -> np.ndarray:
        return entropy_coder.to_weights(self.mask_frequencies)

    def write_mask(self, encoder: RangeEncoder, mask: np.ndarray) -> None:
        header, gaps = _describe_mask(mask)
        for values, fields in ((header, np.arange(len(header))), (gaps, np.full(len(gaps), -1))):
            (row,) = entropy_coder.tokenize_rows((values - self.medians[fields])[None])
            entropy_coder.write_integers(encoder, *row, self._weights[fields])

    def read_mask(self, decoder: RangeDecoder, max_positions: int) -> np.ndarray:
        """Return the next mask without its trailing padding."""

        def read_fields(fields: np.ndarray) -> np.ndarray:
            indices = entropy_coder.read_integers(decoder, self._weights[fields])
            values = entropy_coder.from_zigzag(np.array(indices, np.int64)) + self.medians[fields]
            if ((values < 0) | (values > max_positions)).any():
                raise ValueError("The bytes are damaged: a mask has an invalid size.")
            return values

        *shape, flip_count, first_flip = read_fields(np.arange(len(self.min_shape) + 2)).tolist()
        if math.prod(map(max, shape, self.min_shape.tolist(), strict=True)) > max_positions:
            raise ValueError(f"The bytes are damaged: a mask exceeds {max_positions:,} positions.")
        gaps = read_fields(np.full(max(flip_count - 1, 0), -1))
        flips = np.cumsum([first_flip, *gaps])[:flip_count]
        is_unmasked = np.searchsorted(flips, np.arange(math.prod(shape)), side="right") % 2 == 0
        return is_unmasked.reshape(shape)
