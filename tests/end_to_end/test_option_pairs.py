"""A seeded pairwise sweep over the flags of `onnx-qat quantize`.

A refused run says nothing about its other flags. So `CONFLICTS` states what the command refuses, every other
pair of values must appear in a run that gives a good file, and every conflict must get a one-line refusal.
"""

import functools
import itertools
import json

import numpy as np
import onnx
import pytest

from quantize.cli import main
from tests import pairwise
from tests.saturation import saturating_kernels
from tests.support import images, normal, parse, plain_session, run_plain, sqnr_db

SEEDS, FULL_SEEDS = range(1), range(4)
SAMPLES = 32


def statistics(channels):
    return {
        "gamma": 1 + normal(10, channels, scale=0.2),
        "beta": normal(11, channels, scale=0.2),
        "mean": normal(12, channels, scale=0.1),
        "variance": 1 + normal(13, channels, scale=0.3) ** 2,
    }


def dense():
    """Both layers take blocks and have a normalization, so skipping one of them hides neither."""
    model = parse(
        """g (float[N, 64] x) => (float[N, 64] y) {
            [first] a = Gemm (x, w, b)
            n = BatchNormalization (a, gamma, beta, mean, variance)
            r = Relu (n)
            [last] z = Gemm <transB = 1> (r, v)
            y = BatchNormalization (z, gamma, beta, mean, variance)
        }""",
        21,
        w=normal(0, 64, 64, scale=0.125),
        b=normal(1, 64, scale=0.1),
        v=normal(2, 64, 64, scale=0.18),
        **statistics(64),
    )
    return model, {"x": normal(4, SAMPLES, 64)}


def convolutional():
    model = parse(
        """g (float[N, 3, 8, 8] image) => (float[N, 8] y) {
            [first] a = Conv <strides = [2, 2]> (image, w)
            n = BatchNormalization (a, gamma, beta, mean, variance)
            r = Relu (n)
            p = GlobalAveragePool (r)
            f = Flatten (p)
            [last] y = Gemm (f, v, c)
        }""",
        w=normal(0, 16, 3, 3, 3, scale=0.1),
        v=normal(2, 16, 8, scale=0.3),
        c=normal(3, 8, scale=0.1),
        **statistics(16),
    )
    return model, images(SAMPLES)


def embedding():
    model = parse(
        """g (int64[N, 3] ids) => (float[N, 3, 8] y) {
            e = Gather (table, ids)
            [first] m = MatMul (e, w)
            a = Add (m, b)
            r = Relu (a)
            [last] z = MatMul (r, v)
            y = Add (z, c)
        }""",
        21,
        table=normal(4, 20, 64),
        w=normal(0, 64, 16, scale=0.125),
        b=normal(1, 16, scale=0.1),
        v=normal(2, 16, 8, scale=0.3),
        c=normal(3, 8, scale=0.1),
    )
    return model, {"ids": np.random.default_rng(5).integers(20, size=(SAMPLES, 3))}


# What `--batch-norm` does depends on the model, so they are one factor, and each flag meets each of its values.
FOLDED = {make.__name__: make for make in (dense, convolutional, embedding)}
LIVE = {f"{make.__name__}-live": make for make in (dense, convolutional)}
MODELS = FOLDED | LIVE

# Each factor but the model is a flag. None leaves it out, and True gives it without a value.
FLAGS = {
    "target": ["ort-cpu", "ort-cpu-full", "openvino", "tensorrt", "qnn", "tensorflow"],
    "model": list(MODELS),
    "weight-bits": [None, 3, 4, 8],
    "activation-bits": [None, 5, 8, 16],
    "block-size": [None, 16, 64],
    "float8": [None, True],
    "symmetric": [None, True],
    "skip": [None, "first", "last"],
    "quant-delay": [None, 2],
    "freeze-bn-delay": [None, 2],
    "calibrator": ["auto", "minmax", "ema", "percentile", "mse", "entropy"],
    "reconstruct": [None, True],
    "average-bits": [None, 6],
    "format": ["qdq", "qoperator"],
    "external-data": [None, True],
    "steps": [3, 0],
}
# These do nothing without steps, so only the runs that train have them.
TRAINING_FLAGS = {
    "loss": ["distill", "cross-entropy", "both"],
    "optimizer": ["adam", "sgd"],
    "schedule": ["cosine", "constant"],
    "learning-rate": [None, 0.001],
    "micro-batch-size": [None, 5],
    "max-gradient-norm": [None, 0.1],
    "freeze": [None, "first", "last"],
}
FACTORS = FLAGS | TRAINING_FLAGS
BLOCKS = [16, 64]

# The command refuses a run whose values are in all lists of an entry, and its message has these words.
CONFLICTS = [
    ({"target": ["qnn", "tensorflow"], "block-size": BLOCKS}, "no weights in blocks"),
    ({"target": ["tensorrt"], "block-size": [16]}, "no blocks of 16"),
    ({"target": ["tensorrt"], "block-size": [64], "weight-bits": [3, 8]}, "no weights in blocks of"),
    ({"target": ["tensorrt"], "activation-bits": [5, 16]}, "no activations of"),
    ({"target": ["qnn"], "activation-bits": [5]}, "no activations of"),
    ({"target": ["openvino", "qnn"], "symmetric": [True]}, "no symmetric activations"),
    ({"target": ["ort-cpu", "ort-cpu-full", "openvino", "qnn", "tensorflow"], "float8": [True]}, "no float8"),
    ({"target": ["openvino", "tensorrt", "qnn", "tensorflow"], "format": ["qoperator"]}, "cannot load"),
    ({"block-size": BLOCKS, "activation-bits": [5, 8, 16]}, "only weights are quantized"),
    ({"float8": [True], "weight-bits": [3, 4]}, "float8 has 8 bits"),
    ({"float8": [True], "block-size": [64]}, "no blocks"),
    ({"format": ["qoperator"], "block-size": BLOCKS}, "has no blocks"),
    ({"format": ["qoperator"], "activation-bits": [16]}, "at most 8 bits"),
    ({"reconstruct": [True], "quant-delay": [2]}, "reconstruction needs"),
    ({"reconstruct": [True], "target": ["tensorflow"]}, "reconstruction needs"),
    ({"reconstruct": [True], "model": list(LIVE)}, "reconstruction needs"),
    ({"average-bits": [6], "weight-bits": [3, 4, 8]}, "an average needs"),
    ({"average-bits": [6], "target": ["tensorflow"]}, "an average needs"),
    ({"average-bits": [6], "float8": [True]}, "an average needs"),
    ({"average-bits": [6], "target": ["tensorrt"], "block-size": [64]}, "an average needs"),
]

LEAST_SQNR_DB_AT_8_BITS = 28
LEAST_SQNR_DB = {
    ("weight-bits", 3): 7,
    ("weight-bits", 4): 13,
    ("average-bits", 6): 15,
    ("activation-bits", 5): 15,
    ("float8", True): 20,
    # On so few samples, these calibrators clip.
    ("calibrator", "ema"): 18,
    ("calibrator", "entropy"): 18,
}


def conflicts_in(row):
    """The words of each conflict among the factors that the row has."""
    return [
        words
        for conflict, words in CONFLICTS
        if all(factor in row and row[factor] in values for factor, values in conflict.items())
    ]


def is_allowed(row):
    return not conflicts_in(row)


@functools.cache
def acceptable_pairs():
    """Each pair of values that some run may have, with such a run."""
    found = {}
    for pair in pairwise.all_pairs(FACTORS):
        trains = pair.get("steps") != 0
        if not trains and pair.keys() & TRAINING_FLAGS:
            continue
        if row := pairwise.completed(pair, FACTORS if trains else FLAGS, is_allowed):
            found[frozenset(pair.items())] = row
    return found


@functools.cache
def accepted_rows(seed):
    def is_useful(row):
        return is_allowed(row) and (row["steps"] > 0) == (row.keys() == FACTORS.keys())

    return pairwise.covering_rows(acceptable_pairs(), FACTORS, is_useful, seed)


def refused_rows():
    """For each way to meet a conflict, a run that has no other conflict."""
    for conflict, words in CONFLICTS:
        for values in itertools.product(*conflict.values()):
            given = dict(zip(conflict, values, strict=True))
            row = pairwise.completed(given, FACTORS, lambda row, words=words: conflicts_in(row) == [words])
            yield pytest.param(row, words, id=" ".join(arguments_of(given)))


def arguments_of(row):
    arguments = []
    for factor, value in row.items():
        if value is True:
            arguments.append(f"--{factor}")
        elif value is not None:
            arguments.append(f"--{factor}={value}")
    return arguments


def pytest_generate_tests(metafunc):
    seeds = FULL_SEEDS if metafunc.config.getoption("full") else SEEDS
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", seeds)
    if "accepted_row" in metafunc.fixturenames:
        rows = [row for seed in seeds for row in accepted_rows(seed)]
        rows = rows if metafunc.config.getoption("full") else rows[::3]
        metafunc.parametrize("accepted_row", rows, ids=lambda row: " ".join(arguments_of(row)))


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs the command of a row in an empty folder, and returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(row):
        flags = row | {"batch-norm": "live" if row["model"] in LIVE else "fold"}
        model, inputs = MODELS[flags.pop("model")]()
        onnx.save(model, "float.onnx")
        # With the float model's probabilities as labels, every loss is least at the float model.
        scores = np.exp(run_plain(model, inputs)[0])
        np.savez("data.npz", **inputs, labels=scores / scores.sum(-1, keepdims=True))
        command = "quantize float.onnx --data data.npz -o out.onnx --batch-size 16 --threads 1 --json"
        return main([*command.split(), *arguments_of(flags)]), *capfd.readouterr()

    return run


def least_sqnr_db(row):
    """The floor of the coarsest setting in the row."""
    floors = [floor for (factor, value), floor in LEAST_SQNR_DB.items() if row[factor] == value]
    if (row["target"], row["block-size"]) == ("tensorrt", 64):
        floors.append(LEAST_SQNR_DB["weight-bits", 4])
    floor = min(floors, default=LEAST_SQNR_DB_AT_8_BITS)
    # This target has one scale for a whole matrix, which costs about half a bit.
    return floor - 3 if row["target"] == "tensorflow" else floor


def test_the_runs_cover_every_pair_that_is_not_a_conflict(seed):
    covered = set().union(*map(pairwise.pairs_in, accepted_rows(seed)))
    left_out = [pair for pair in pairwise.all_pairs(FACTORS) if frozenset(pair.items()) not in covered]
    for pair in left_out:
        does_nothing = pair.get("steps") == 0 and pair.keys() & TRAINING_FLAGS
        assert does_nothing or all(conflicts_in({"target": each} | pair) for each in FLAGS["target"]), pair


def test_a_run_without_a_conflict_gives_a_good_file(accepted_row, run, tmp_path):
    row = accepted_row
    status, out, err = run(row)
    assert status == 0, err
    assert (json.loads(out)["steps"] or 0) == row["steps"]
    assert (tmp_path / "out.onnx.data").exists() == bool(row["external-data"])
    onnx.checker.check_model("out.onnx", full_check=True)

    model, inputs = MODELS[row["model"]]()
    (got,) = run_plain("out.onnx", inputs)
    if row["target"] == "ort-cpu":
        assert not saturating_kernels("out.onnx")
    elif not (row["format"] == "qoperator" and row["symmetric"]):
        # The other targets may saturate on x86 without VNNI. With int8 activations in integer operators,
        # onnxruntime finds no kernel under the option that prevents it.
        (got,) = plain_session("out.onnx", never_saturates=True).run(None, inputs)
    assert sqnr_db(run_plain(model, inputs)[0], got) > least_sqnr_db(row)


@pytest.mark.parametrize(("row", "words"), list(refused_rows()))
def test_a_conflict_is_refused_in_one_line(row, words, run, tmp_path):
    status, out, err = run(row)
    lines = [line for line in err.splitlines() if not line.startswith("warning: ")]
    assert (status, out, len(lines)) == (2, "", 1), err
    assert lines[0].startswith("error: ") and words in lines[0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.npz", "float.onnx"]
