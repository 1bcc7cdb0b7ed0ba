"""Real local ranks. One launch runs nearly everything, since starting processes is the slow part."""

import json
import os
import pickle
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import onnx
import pytest

import quantize
from quantize.cli import main
from quantize.runtime.ranks import Ranks
from tests.end_to_end import on_ranks
from tests.support import images, run_plain, sqnr_db
from tests.training_support import (
    W,
    cross_entropy_gradient,
    logged,
    ragged_tokens,
    residual_layers,
    two_layers,
    vectors,
)

MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts"))
# Only so that a deadlock fails the test and does not hang it.
DEADLINE_SECONDS = 600


def launch(folder, *arguments):
    if MPIEXEC is None:
        pytest.skip("needs the packages mpich and mpi4py")
    onnx.save(two_layers(), folder / "model.onnx")
    onnx.save(two_layers(seed=1), folder / "other.onnx")
    np.savez(folder / "data.npz", **vectors(100))
    command = [MPIEXEC, "-n", "2", sys.executable, "-m", on_ranks.__name__, *arguments]
    settings = {"PYTHONPATH": str(Path(__file__).parents[2]), "MPIEXEC_TIMEOUT": str(DEADLINE_SECONDS)}
    environment = os.environ | settings | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    done = launch(folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return [pickle.loads((folder / f"rank{rank}.pickle").read_bytes()) for rank in range(2)]


@pytest.fixture(scope="module")
def alone():
    return on_ranks.library(None)


# These share one launch, so they are one test: a parallel run would repeat it in each worker.
@pytest.mark.full
def test_two_ranks(ranks, alone, folder):
    all_hold_the_same(ranks, alone)
    calibration_is_that_of_one_rank(ranks[0], alone)
    blocks_beat_the_closed_form(ranks[0])
    gradients_are_those_of_one_rank(ranks[0], alone)
    observed_state_is_that_of_the_whole_batch(ranks[0], alone)
    only_the_leader_writes_and_prints(ranks)
    a_signal_to_one_rank_saves_and_stops_all(ranks, folder)
    a_failure_on_any_rank_is_one_line(ranks, folder)


def all_hold_the_same(ranks, alone):
    for name in (*alone, "other processor"):
        np.testing.assert_equal(ranks[1][name], ranks[0][name], err_msg=name)


def calibration_is_that_of_one_rank(shared, alone):
    for calibrator in ("ema", "entropy"):
        np.testing.assert_equal(shared[calibrator], alone[calibrator])
    assert "w/float" in alone["corrected"]
    for name, array in alone["corrected"].items():
        np.testing.assert_allclose(shared["corrected"][name], array, atol=1e-4, err_msg=name)
    widths = [
        [each.i for node in results["mixed"].graph.node for each in node.attribute if each.name == "num_bits"]
        for results in (shared, alone)
    ]
    assert widths[0] == widths[1] and 4 in widths[0]


def blocks_beat_the_closed_form(shared):
    options, fresh = {"weight_bits": 2, "activation_bits": 6, "reconstruct_steps": 0}, vectors(1000, seed=1)
    closed = quantize.quantize_model(residual_layers(), vectors(300), **options)
    wanted, before, after = (
        run_plain(each, fresh)[0] for each in (residual_layers(), closed, quantize.export(shared["blocks"]))
    )
    assert sqnr_db(wanted, after) > sqnr_db(wanted, before) + 0.5


def gradients_are_those_of_one_rank(shared, alone):
    slope = cross_entropy_gradient(*ragged_tokens(13).values())
    np.testing.assert_allclose(W - shared["tokens"][0]["w"], slope, atol=1e-6)
    (got, losses), (wanted, wanted_losses) = shared["learned"], alone["learned"]
    moved = [name for name, start in alone["start"].items() if not np.array_equal(start, wanted[name])]
    assert {"w", "c", "w/weights_quant/max", "r/act_quant/max"} <= set(moved)
    for name in moved:
        start, move = alone["start"][name], np.abs(wanted[name] - alone["start"][name]).max()
        assert np.abs(got[name] - wanted[name]).max() < 1e-4 * move + 3e-7 * np.abs(start).max(), name
    np.testing.assert_allclose(losses, wanted_losses, rtol=1e-4)


def observed_state_is_that_of_the_whole_batch(shared, alone):
    """As far as it comes before the first live normalization, which goes by each rank's own samples."""
    got, wanted = shared["observed"][0], alone["observed"][0]
    of_input = [name for name in wanted if name.startswith("image/")]
    assert len(of_input) == 6 and wanted[of_input[0]] < images(8)["image"].min() / 100
    for name in of_input:
        assert got[name] == wanted[name], name
    np.testing.assert_allclose(got["mean"], wanted["mean"], atol=1e-6)
    assert not np.allclose(got["mean"], 0, atol=1e-3)


def only_the_leader_writes_and_prints(ranks):
    for name in ("whole", "resumed", "plan"):
        assert ranks[1][name] == (0, "", "")
    summary = json.loads(ranks[0]["whole"][1])
    assert (summary["ranks"], summary["steps"], summary["best_step"] > 5) == (2, 12, True)
    assert 1 < summary["bytes_per_step"] / (4 * summary["trained_parameters"]) < 1.5
    assert json.loads(ranks[0]["plan"][1])["plan"]


def a_signal_to_one_rank_saves_and_stops_all(ranks, folder):
    assert [each["terminated"][0] for each in ranks] == [143, 143]
    assert json.loads(ranks[0]["resumed"][1])["resumed_from"] == 5
    assert (folder / "out.onnx").read_bytes() == (folder / "whole.onnx").read_bytes()
    assert logged(folder / "out.log") == logged(folder / "whole.log")


def a_failure_on_any_rank_is_one_line(ranks, folder):
    causes = {
        "failed": "on rank 1: MemoryError",
        "bad input": "batch of 1",
        "other seed": "rank 1 has other settings",
    }
    for name, cause in causes.items():
        status, out, err = ranks[0][name]
        assert (status, out, err.count("\n"), cause in err) == (2, "", 1, True), err
        assert ranks[1][name] == (2, "", "")
    assert not (folder / "never.onnx").exists()


@pytest.mark.full
def test_a_rank_that_is_killed_ends_the_job(tmp_path):
    done = launch(tmp_path, "die")
    assert done.returncode != 0 and "signal 9" in done.stdout + done.stderr
    assert "timed out" not in (done.stdout + done.stderr).lower()
    assert not (tmp_path / "never.onnx").exists()


@pytest.mark.parametrize(
    "variables", [("PMI_SIZE", "PMI_RANK"), ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")]
)
def test_without_the_extra_one_rank_says_so_and_none_runs(variables, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setenv(variables[0], "4")
    for rank in range(4):
        monkeypatch.setenv(variables[1], str(rank))
        assert main(["plan", "model.onnx"]) == 2
    err = capsys.readouterr().err
    assert err.count("\n") == 1 and "pip install 'onnx-qat[mpi]'" in err


@pytest.mark.parametrize(
    ("count", "unit", "sizes"), [(7, 1, [3, 2, 2]), (2, 1, [1, 1, 0]), (14, 4, [8, 4, 2]), (8, 4, [3, 3, 2])]
)
def test_shares_hold_every_item_once_and_whole_batches_where_they_can(count, unit, sizes):
    shares = []
    for rank in range(3):
        ranks = Ranks()
        ranks.rank, ranks.size = rank, 3
        shares.append(list(ranks.share_of(range(count), unit)))
    assert list(map(len, shares)) == sizes
    assert [item for share in shares for item in share] == list(range(count))


@pytest.mark.full
@pytest.mark.skipif(MPIEXEC is None, reason="needs the packages mpich and mpi4py")
def test_a_bad_flag_on_one_rank_ends_the_job(tmp_path):
    command = ["-n", "1", sys.executable, "-m", "quantize", "plan", "model.onnx"]
    environment = os.environ | {"MPIEXEC_TIMEOUT": str(DEADLINE_SECONDS)}
    line = [MPIEXEC, *command, ":", *command, "--newer"]
    done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("error: on rank 1"), "--newer" in done.stderr) == (2, 1, True)


COMMAND = shlex.join([sys.executable, "-m", "quantize"])
TRAIN = f"{COMMAND} train graph.onnx --data data.npz --steps 1 -o trained.onnx"
ON_RANK_1 = f"import os, sys; os.environ['PMI_RANK'] == '1' and sys.exit(os.system({TRAIN!r}) != 0)"


@pytest.mark.full
@pytest.mark.skipif(MPIEXEC is None or sys.platform != "linux", reason="needs Linux, mpich and mpi4py")
@pytest.mark.parametrize(
    ("program", "trained", "shared"),
    [
        (["sh", "-c", f"{COMMAND} plan model.onnx && {TRAIN} && {TRAIN}"], 2, 1),
        ([sys.executable, "-c", f"from mpi4py import MPI; {ON_RANK_1}"], 1, 0),
        ([sys.executable, "-c", ON_RANK_1], 1, 0),
    ],
    ids=["in a row", "from a rank that uses MPI", "from one that does not"],
)
def test_commands_that_the_launcher_did_not_start_itself(tmp_path, monkeypatch, program, trained, shared):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPIEXEC_TIMEOUT", str(DEADLINE_SECONDS))
    onnx.save(two_layers(), "model.onnx")
    np.savez("data.npz", **vectors(16))
    assert main(["prepare", "model.onnx", "-o", "graph.onnx"]) == 0
    done = subprocess.run([MPIEXEC, "-n", "2", *program], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("Wrote"), done.stdout.count("Ranks")) == (0, trained, shared)
