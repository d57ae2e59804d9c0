"""Stored codecs must decode their stored bytes in every later release, on every backend."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, TOLERANCE

import mine_ib
from mine_ib_cli import main

STORED = ROOT / "tests/stored/format1/codec"


@pytest.mark.contract
@pytest.mark.parametrize("name", ["vector", "tokens"])
def test_stored_codec_reproduces_its_bytes_and_codes(name):
    codec = mine_ib.load_codec(STORED / f"{name}.keras")
    expected = json.loads((STORED / "expected.json").read_text())[name]
    messages = list(map(bytes.fromhex, expected["messages"]))
    stream = (STORED / f"{name}.mib").read_bytes()
    assert codec.digest == expected["digest"]
    for codes in (codec.decompress(messages), codec.decompress_stream(stream)):
        np.testing.assert_allclose(codes, expected["codes"], rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(codec.decode(codes), expected["outputs"], 10 * TOLERANCE, TOLERANCE)
    if TOLERANCE < 1e-3:  # A GPU's rounding can select other symbols.
        assert codec.compress(np.array(expected["inputs"])) == messages
        assert codec.compress_stream(np.array(expected["inputs"])) == stream


def test_stored_file_and_its_sidecar_reproduce_their_predictions(tmp_path):
    paths = [STORED.parent / "estimator_run", STORED / "table.mib", "--out", tmp_path / "out.csv"]
    assert main(["decompress", *map(str, paths)]) == 0
    expected = pd.read_csv(STORED / "table.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out.csv"), expected, atol=10 * TOLERANCE)
