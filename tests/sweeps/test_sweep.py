"""`sweep` from end to end: results, resuming, failures and executors."""

import concurrent.futures
import contextlib
import gc
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import build_small_model, make_blobs, make_child_environment, make_classifier

import mine_ib
from mine_ib.sweeps import executors
from mine_ib.sweeps.trial import SweepData
from mine_ib_cli import main

TRAIN = make_blobs(512)
VALIDATION = make_blobs(300, seed=1)
OPTIONS = {"betas": [0.02, 0.05, 0.1, 0.2], "epochs": 8, "batch_size": 64, "verbose": False}


def run_sweep(build=build_small_model, train=TRAIN, **options):
    return mine_ib.sweep(build, train, VALIDATION, **{**OPTIONS, **options})


def get_results(curve):
    return curve.to_frame().drop(columns="seconds")


@pytest.fixture(scope="module")
def curve(tmp_path_factory):
    return run_sweep(directory=tmp_path_factory.mktemp("sweep"))


@pytest.mark.contract
@pytest.mark.long
def test_points_are_evaluated_and_their_models_load(curve):
    frame = curve.to_frame()
    expected_columns = ["beta", "seed", "rate_lower", "rate_upper", "relevance", "task_loss"]
    assert list(frame.columns[:6]) == expected_columns
    assert frame.rate_upper.is_monotonic_decreasing
    model = curve.model(0.1)
    assert model.beta == 0.1
    assert model.information(*VALIDATION).rate_upper == pytest.approx(frame.rate_upper[2])
    assert curve.best(frame.rate_upper[3]).beta == 0.2
    assert curve.history(0.2)["beta"][-1] == pytest.approx(0.2)
    assert "rate_upper" in curve._repr_html_()


def test_bytes_are_those_of_the_point_codec(curve):
    with pytest.raises(ValueError, match="measure_bytes=True"):
        curve.plot_bytes()
    measured = run_sweep(betas=[0.02], measure_bytes=True)
    (point,) = measured.to_frame().itertuples()
    model = measured.model(0.02)
    codec = mine_ib.fit_codec(model, TRAIN[0])
    messages = codec.compress(VALIDATION[0])
    accuracy = np.mean(np.argmax(model.decode(codec.decompress(messages)), 1) == VALIDATION[1])
    assert point.message_bytes == pytest.approx(np.mean([len(message) for message in messages]))
    assert point.codec_accuracy == pytest.approx(accuracy)
    expected = [[point.bytes, 100 - 100 * accuracy]]
    np.testing.assert_allclose(measured.plot_bytes().lines[0].get_xydata(), expected, 1e-5)


def test_curve_plots_its_rates_and_errors(curve):
    frame = curve.to_frame()
    rates = curve.plot().lines[0].get_xdata()
    np.testing.assert_allclose(rates[~np.isnan(rates)], frame.rate_upper)
    np.testing.assert_allclose(curve.plot_error().lines[0].get_ydata(), 100 - 100 * frame.accuracy)


@pytest.mark.slow
def test_sweep_matches_the_exact_gaussian_curve():
    def build(beta):
        encoder, decoder = mine_ib.GaussianEncoder(None, 2), mine_ib.GaussianDecoder(2)
        model = mine_ib.InformationBottleneck(encoder, decoder, beta, "vib")
        decay = keras.optimizers.schedules.CosineDecay(0.03, 2400)
        model.compile(keras.optimizers.Adam(decay), mine_ib.GaussianNLL())
        return model

    train, validation = (mine_ib.synthetic.gaussian(n, 0.9, 2, seed=n)[:2] for n in (30_000, 4000))
    betas = [0.02, 0.05, 0.15, 0.5, 1.5]
    frame = mine_ib.sweep(build, train, validation, betas=betas, epochs=8, verbose=False).to_frame()
    exact = mine_ib.gaussian_curve(np.kron([[1, 0.9], [0.9, 1]], np.eye(2)), 2, betas)
    np.testing.assert_allclose(frame.rate_upper, exact.rate, atol=0.15)


@pytest.mark.slow
def test_executor_builds_every_model_and_receives_the_data_once(curve, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    environments = set()
    models = weakref.WeakSet()

    def build(beta):
        names = ("XLA_PYTHON_CLIENT_PREALLOCATE", "TF_FORCE_GPU_ALLOW_GROWTH")
        environments.add((threading.current_thread().name[:6], *map(os.environ.get, names)))
        model = build_small_model(beta)
        models.add(model)
        return model

    class CountingExecutor(concurrent.futures.ThreadPoolExecutor):
        transfer_count = 0

        def submit(self, function, *arguments):
            self.transfer_count += any(isinstance(value, SweepData) for value in arguments)
            return super().submit(function, *arguments)

    with CountingExecutor(1, "worker") as executor:
        pd.testing.assert_frame_equal(
            get_results(run_sweep(build, executor=executor)), get_results(curve)
        )
    assert environments == {("worker", "false", "true")}
    assert executor.transfer_count == 1
    assert not executors._worker_data
    gc.collect()
    assert not models


@pytest.mark.contract
@pytest.mark.long
def test_changed_settings_are_rejected_by_name(curve):
    def build_with_other_learning_rate(beta):
        return make_classifier(beta, penalty="vib", optimizer=keras.optimizers.Adam(0.5))

    for options, message in [
        ({"epochs": 9}, "epochs was 8, and is now 9"),
        ({"train": (TRAIN[0], TRAIN[1][::-1])}, "train_data.checksum"),
        ({"build": build_with_other_learning_rate}, "learning_rate"),
        ({"betas": [0.1]}, "betas"),
    ]:
        with pytest.raises(ValueError, match=message):
            run_sweep(directory=curve.directory, **options)
    pd.testing.assert_frame_equal(run_sweep(directory=curve.directory).to_frame(), curve.to_frame())


def test_layers_shared_between_builds_are_rejected():
    shared_layer = keras.layers.Dense(3)
    with pytest.raises(RuntimeError, match="must create new layers"):
        run_sweep(lambda beta: make_classifier(beta, [shared_layer], penalty="vib"), betas=[0.1])


@pytest.mark.slow
def test_failed_collapsed_and_different_models_do_not_affect_other_points():
    def build(beta):
        if beta == 0.05:
            raise RuntimeError("<b>no</b>")
        if beta == 0.02:
            return make_classifier(beta, [keras.layers.Dense(7)], penalty="vib")
        return build_small_model(100.0 if beta == 0.06 else beta)

    tf = pytest.importorskip("tensorflow")
    dataset = tf.data.Dataset.from_tensor_slices(TRAIN).batch(64)
    with pytest.warns(RuntimeWarning, match="1 of 5 points failed"):
        curve = run_sweep(build, dataset, betas=[0.02, 0.03, 0.04, 0.05, 0.06])
    frame = curve.to_frame()
    assert frame.error[3] == "RuntimeError: <b>no</b>"
    assert "<b>" not in curve._repr_html_()
    assert frame.rate_upper[4] < 0.2
    assert frame.accuracy[2] > 0.8
    assert (frame.epochs[0], curve.model(0.02).encoder.backbone.layers[-1].units) == (8, 7)


@pytest.mark.slow
def test_each_point_reaches_its_target_rate():
    def build(rate):
        decay = keras.optimizers.schedules.CosineDecay(0.01, 1600)
        return make_classifier(None, optimizer=keras.optimizers.Adam(decay), target_rate=rate)

    frame = run_sweep(
        build, make_blobs(6400), betas=None, target_rates=[1.0, 2.0], epochs=16
    ).to_frame()
    np.testing.assert_allclose(frame.rate_upper, frame.target_rate, atol=0.2)


def start_sweep_process(directory):
    code = "import sys, test_sweep; test_sweep.run_sweep(directory=sys.argv[1])"
    return subprocess.Popen(
        [sys.executable, "-c", code, directory],
        env=make_child_environment(),
        stderr=subprocess.DEVNULL,
    )


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.slow
def test_killed_and_concurrent_sweeps_give_the_same_table(curve, tmp_path):
    for name in ("sweep.json", "seed0-point002/point.json"):
        process = start_sweep_process(tmp_path)
        wait_until((tmp_path / name).exists)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    # A process that is killed during a write leaves such a directory.
    (tmp_path / ".partial-left" / "seed0-point002").mkdir(parents=True)
    assert len(mine_ib.Curve(tmp_path).to_frame()) < 4
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for resumed in pool.map(lambda _: run_sweep(directory=tmp_path), range(2)):
            pd.testing.assert_frame_equal(
                get_results(resumed), get_results(curve), check_exact=True
            )
    assert not list(tmp_path.glob(".partial*"))


def test_unreadable_record_is_rejected(curve, tmp_path):
    shutil.copytree(curve.directory, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "seed0-point003/point.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "format": 99}))
    with pytest.raises(ValueError, match="format 99"):
        mine_ib.Curve(tmp_path).to_frame()
    file.write_text("{")
    with pytest.raises(ValueError, match="point.json is damaged"):
        run_sweep(directory=tmp_path)


@pytest.mark.slow
def test_dask_sweep_finishes_after_a_worker_is_killed(curve, tmp_path):
    pytest.importorskip("distributed")
    from distributed import Client, get_task_stream

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = f"tcp://127.0.0.1:{port}"
    loopback_options = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    commands = [
        ["scheduler", "--port", str(port)],
        *[["worker", address, "--no-nanny", "--nthreads", "1"]] * 2,
    ]
    with contextlib.ExitStack() as stack:
        for index, command in enumerate(commands):
            working_directory = tmp_path / f"process{index}"
            working_directory.mkdir()
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *command, *loopback_options],
                env=make_child_environment(),
                cwd=working_directory,
                stderr=subprocess.DEVNULL,
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
        client = stack.enter_context(Client(address, timeout=60))
        client.wait_for_workers(2, timeout=60)
        worker_pids = client.run(os.getpid)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            running = pool.submit(
                run_sweep, executor=client, seeds=[0, 1], directory=tmp_path / "sweep"
            )
            wait_until(lambda: running.done() or list(tmp_path.glob("sweep/seed*")))
            wait_until(lambda: running.done() or any(client.processing().values()))
            assert not running.done(), running.result()
            busiest_worker = max(client.processing().items(), key=lambda item: len(item[1]))[0]
            os.kill(worker_pids[busiest_worker], signal.SIGKILL)
            frame = get_results(running.result(timeout=180))
        options = ["--hidden=8", "--penalty=vib", "--betas=0.1", "--epochs=1", "--quiet"]
        with get_task_stream(client) as tasks:
            assert main(["sweep", *options, f"--scheduler={address}", f"--out={tmp_path}/c"]) == 0
        assert any("on_worker" in task["key"] for task in tasks.data)
    assert len(frame) == 8
    assert frame.error.isna().all()
    pd.testing.assert_frame_equal(frame[:4], get_results(curve))
