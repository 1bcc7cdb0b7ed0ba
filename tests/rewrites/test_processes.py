import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import quantize
from rewrites.program import SessionSettings
from tests.support import normal, parse

FORKING = """
import os, signal, sys
import numpy as np
import quantize
from tests.support import normal, parse

model = parse("g (float[N, 256] x) => (float[N, 256] y) { y = MatMul (x, w) }", w=normal(0, 256, 256))
used, unused = (quantize.Session(model, threads=2) for _ in range(2))
feeds = {"x": normal(1, 256, 256)}
wanted = used.run(feeds)["y"]
if os.fork() == 0:
    signal.alarm(120)  # Only so that a deadlock fails the test and does not hang it.
    sys.exit(not np.array_equal(used.run(feeds)["y"], wanted))
sys.exit(os.wait()[1] != 0 or not np.array_equal(used.run(feeds)["y"], wanted))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_a_session_and_exits():
    subprocess.run([sys.executable, "-c", FORKING], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize(("mask", "wanted", "threads"), [({2, 5}, 0, 2), ({2}, 3, 3), (set(range(8)), 0, 0)])
def test_the_default_threads_stay_within_the_cpu_mask(monkeypatch, mask, wanted, threads):
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: mask, raising=False)
    assert SessionSettings(threads=wanted).options().intra_op_num_threads == threads


def test_threads_that_share_a_session_get_their_own_results_and_lose_no_update():
    model = parse("g (float[N, 64] x) => (float[N, 64] y, float[N, 64] z) { y = Neg (x) z = Relu (y) }")
    model = quantize.insert(model, "y", quantize.quant_ops.MovingAvgQuantize, name_prefix="q")
    shared, alone = (quantize.Session(model, threads=1) for _ in range(2))
    # All batches have the same range, so the order of the runs does not matter.
    batches = [np.roll(normal(0, 256, 64), shift) for shift in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: shared.run({"x": x})["z"], batches))
    for x, z in zip(batches, results, strict=True):
        alone.run({"x": x})
        np.testing.assert_allclose(z, np.maximum(-x, 0), atol=0.1)
    np.testing.assert_equal(dict(shared.variables), dict(alone.variables))
