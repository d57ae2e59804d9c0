import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("MPLBACKEND", "Agg")

import keras
import numpy as np
import pytest
from hypothesis import settings

import mine_ib

mine_ib.enable_compile_cache()
gc.set_threshold(50_000)  # Tracing allocates so many objects that collecting them is slow.

collect_ignore = (
    [] if keras.backend.backend() == "tensorflow" else ["tests/training/test_keras_features.py"]
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _random_seed():
    keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True)
def _doctest_globals(doctest_namespace):
    doctest_namespace.update(keras=keras, mine_ib=mine_ib, np=np)
