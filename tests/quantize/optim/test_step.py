import pytest

import quantize
from quantize.data import DataOptions
from quantize.pipeline.job import Job
from quantize.runtime.cpu import recompute
from quantize.runtime.cpu.backend import CpuBackend
from quantize.training.options import TrainOptions
from tests.selection import full_only
from tests.support import count_ops, images, small_cnn


def losses(graph, threads):
    return Job(quantize.load(graph), images(64), DataOptions(), threads).train(TrainOptions(10)).losses


@pytest.mark.parametrize(
    "options", [{}, full_only({"batch_norm": "live"}), full_only({"target": "tensorflow"})], ids=str
)
def test_neither_quantizing_again_nor_the_number_of_threads_changes_a_bit(options, monkeypatch):
    graph = quantize.calibrate(
        quantize.create_training_graph(small_cnn(), weight_bits=3, **options), images(64)
    )
    usual = losses(graph, threads=1)
    programs, lowered = [], CpuBackend.lowered

    def spy(*arguments):
        programs.append(count_ops(model := lowered(*arguments)))
        return model

    monkeypatch.setattr(CpuBackend, "lowered", spy)
    monkeypatch.setattr(recompute, "LEAST_SAVING_BYTES", 0)
    assert losses(graph, threads=3) == usual
    (step,) = (counts for counts in programs if counts["AdamUpdate"])
    assert step["After"] > 3 and step["Relu"] == 0 and usual[10] != usual[0]
