"""Hashed word features of free text."""

import collections
import re
import unicodedata
import zlib
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

MAX_WORDS = 1000
"""Limit on the features of one column, as for the levels of a category."""

MIN_ROWS_PER_WORD = 5
"""A word in fewer rows gets no feature, because its weight could only overfit."""

MAX_CELLS = 10**8
"""Limit on the rows times the features of one column, which take 400 MB as float32."""

_UNSPACED_SCRIPTS = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
"""Thai, Lao, Japanese and Chinese have no word separator, so each character is a word."""

_WORD_PATTERN = re.compile(rf"[{_UNSPACED_SCRIPTS}]|(?:[^\W{_UNSPACED_SCRIPTS}]|[\u0900-\u0dff])+")


def count_words(text: pd.Series) -> pd.Series:
    """Count the space-separated words of each value, so that an id such as "AB-12" is one word."""
    return text.str.count(rf"[{_UNSPACED_SCRIPTS}]|[^\s{_UNSPACED_SCRIPTS}]+")


def hash_words(text: str) -> set[int]:
    """Return the CRC-32 of each case-folded word. Stored models depend on these values."""
    words = _WORD_PATTERN.findall(unicodedata.normalize("NFKC", text).casefold())
    return {zlib.crc32(word.encode()) for word in words}


def select_word_hashes(text: pd.Series) -> tuple[int, ...]:
    """Return the hashes of the words that occur in the most rows of `text`."""
    counts = collections.Counter(word for cell in text.dropna() for word in hash_words(cell))
    frequent = [word for word, count in counts.items() if count >= MIN_ROWS_PER_WORD]
    frequent.sort(key=lambda word: (-counts[word], word))
    return tuple(frequent[: min(MAX_WORDS, MAX_CELLS // len(text))])


def encode_words(text: pd.Series, hashes: tuple[int, ...]) -> np.ndarray:
    """Return a matrix with a row for each value, which indicates the `hashes` of its words."""
    indices = {word: index for index, word in enumerate(hashes)}
    matrix = np.zeros((len(text), len(hashes)), np.float32)
    for row, cell in zip(matrix, text.fillna(""), strict=True):
        row[[indices[word] for word in hash_words(cell) if word in indices]] = 1
    return matrix
