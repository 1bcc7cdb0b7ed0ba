import numpy as np
import pytest

import quantize
from tests.support import count_kernels, normal, parse, run_plain, sqnr_db


@pytest.mark.parametrize("inputs", [32, 40])
@pytest.mark.parametrize("transposed", [0, 1])
def test_blocks_of_a_weight_that_live_batch_normalization_computes(inputs, transposed):
    model = parse(
        f"""g (float[N, {inputs}] x) => (float[N, 8] y) {{
            h = Gemm <transB = {transposed}> (x, w) y = BatchNormalization (h, gamma, beta, mean, variance)
        }}""",
        w=normal(0, *(inputs, 8)[:: -1 if transposed else 1]),
        gamma=2 + normal(1, 8, scale=0.3),
        beta=normal(2, 8),
        mean=normal(3, 8),
        variance=np.full(8, 3.0),
    )
    data = {"x": normal(4, 32, inputs)}
    graph = quantize.create_training_graph(model, block_size=16, batch_norm="live")
    assert sqnr_db(run_plain(model, data)[0], run_plain(quantize.export(graph), data)[0]) > 35

    trainer = quantize.Trainer(graph, data, quantize.TrainOptions(steps=3, batch_size=16))
    assert len(list(trainer)) == 3
    trained = trainer.to_model(best=False)
    exported, simulated = quantize.export(trained), quantize.Session(quantize.create_eval_graph(trained))
    assert sqnr_db(simulated.run(data)["y"], run_plain(exported, data, optimize=False)[0]) > 90
    assert count_kernels(exported)["MatMulNBits"] == 1
