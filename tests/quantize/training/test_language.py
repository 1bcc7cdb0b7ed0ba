"""A language model trains its scales, on losses that are computed token by token."""

import numpy as np
import pytest

import quantize
from models.synthetic.decoders import Sizes, optimum_decoder
from quantize.data import open_samples
from quantize.graph.modes import float_model
from quantize.graph.quantizer import quantizers_in
from quantize.graph.roles import Roles
from quantize.graph.signatures import signature_for
from quantize.runtime.cpu.backend import CpuBackend
from quantize.runtime.gpu.backend import GpuBackend
from quantize.training import scales
from quantize.training.token_objective import TokenObjective
from rewrites.autodiff import GradientBuilder
from rewrites.editing import keep_outputs
from rewrites.values import find_values
from tests.language_support import (
    FORMS,
    TINY,
    WIDE,
    divergence,
    log_softmax,
    logits_of,
    perplexity,
    token_ids,
)
from tests.quantize.runtime.gpu.host_memory import HostMemory
from tests.selection import full_only

IDS, UNSEEN = token_ids(80), token_ids(8, seed=1)


def calibrated(model, **options):
    options = options or {"weight_bits": 4, "block_size": 32}
    return quantize.calibrate(quantize.create_training_graph(model, **options), IDS[:24])


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(scales, "MOST_WEIGHTS_TO_TRAIN", 0)


@pytest.fixture(scope="module")
def graph():
    return calibrated(optimum_decoder(TINY))


def integers(model):
    tensors = quantize.export(model).graph.initializers
    return {name: x.const_value.numpy().astype(np.int8) for name, x in tensors.items() if "/int" in name}


@pytest.mark.parametrize("loss", ["distill", "cross-entropy", "both"])
@pytest.mark.parametrize("backend", [CpuBackend(), GpuBackend(device=HostMemory())], ids=["cpu", "gpu"])
def test_the_loss_and_its_gradient_follow_their_formulas(graph, loss, backend):
    student, ids, mask = float_model(graph, original=False), UNSEEN[:2], np.arange(16) < [[16], [9]]
    labels = np.where(np.arange(16) % 3 == 0, -100, UNSEEN[2:4])
    samples = open_samples(
        {"input_ids": ids, "attention_mask": mask, "labels": labels}, signature_for(graph.graph)
    )
    objective = TokenObjective(graph, samples, quantize.TrainOptions(1, loss=loss), backend)
    op = GradientBuilder(student.graph, "test")
    added, (logits,) = (
        objective.add_loss(op),
        find_values(student.graph, [Roles.of(student.graph).heads[0].logits]),
    )
    (slope,) = op.backpropagate(list(student.graph), [(added.terms[0], op.constant(1.0))], [logits])
    keep_outputs(student.graph, [op.output("loss", added.terms[0]), op.output("slope", slope), logits])
    (batch,) = samples.batches([0, 1], 2)
    feeds = batch.inputs | dict(zip(added.inputs, objective.targets(batch), strict=True))
    got, slope, z = backend.open(student).run(feeds).values()
    exact, labelled = log_softmax(logits_of(optimum_decoder(TINY), ids)), mask & (labels >= 0)

    def formula(z):
        kl = (np.exp(exact) * (exact - log_softmax(z))).sum(axis=2)[mask]
        entropy = -np.take_along_axis(log_softmax(z), labels[..., None], 2)[..., 0][labelled]
        both = kl.mean() + 0.1 * entropy.sum() / mask.sum()
        return {"distill": kl.mean(), "cross-entropy": entropy.mean(), "both": both}[loss]

    step = 1e-4 * np.random.default_rng(0).standard_normal(z.shape)
    assert got == pytest.approx(formula(z), rel=1e-3)
    assert (slope * step).sum() == pytest.approx((formula(z + step) - formula(z - step)) / 2, rel=1e-2)


@pytest.mark.parametrize(
    ("form", "sizes", "options"),
    [
        ("genai", TINY, {}),
        ("optimum", Sizes(width=72), {}),
        # At 4 bits, one scale for each channel can gain only about as much as is asked for below.
        full_only("optimum", WIDE, {"weight_bits": 2}),
    ],
)
def test_training_gains_and_leaves_the_integers(form, sizes, options):
    model = FORMS[form](sizes)
    before = calibrated(model, **options)
    trainer = quantize.Trainer(
        before, IDS, quantize.TrainOptions(24, batch_size=8, learning_rate=0.003, validation_data=UNSEEN)
    )
    *_, last = trainer
    after, wanted = trainer.to_model(best=False), logits_of(model, UNSEEN)
    errors = [divergence(wanted, logits_of(quantize.export(each), UNSEEN)) for each in (before, after)]
    assert errors[1] < 0.95 * errors[0]
    # The export is what was trained, but for the kernels' own rounding.
    assert errors[1] == pytest.approx(last.validation_loss, rel=0.1)
    np.testing.assert_equal(integers(after), integers(before))
    assert integers(after)


@pytest.mark.parametrize("form", ["optimum", full_only("genai")])
def test_scaled_results_train_as_scaled_weights_do(form, monkeypatch):
    before = calibrated(FORMS[form](WIDE), weight_bits=4)

    def gains():
        trainer = quantize.Trainer(before, IDS, quantize.TrainOptions(2, batch_size=4, learning_rate=0.01))
        losses = [each.loss for each in trainer]
        graphs = before.graph, trainer.to_model(best=False).graph
        old, new = (
            np.concatenate([q.stored_range()[1] for q in quantizers_in(each) if q.is_weight])
            for each in graphs
        )
        return losses, new / old - 1

    losses, moves = gains()
    monkeypatch.setattr(scales, "_scale_results", lambda *_: None)
    wanted_losses, wanted_moves = gains()
    assert losses == pytest.approx(wanted_losses, rel=0.02)
    assert np.corrcoef(moves, wanted_moves)[0, 1] > 0.95


def test_micro_batches_and_a_checkpoint_change_nothing(graph, tmp_path):
    options = {"steps": 4, "batch_size": 6, "checkpoint": tmp_path / "run.ckpt", "micro_batch_size": 4}
    whole = [each.loss for each in quantize.Trainer(graph, IDS, quantize.TrainOptions(4, batch_size=6))]
    trainer = quantize.Trainer(graph, IDS, quantize.TrainOptions(**options))
    losses = [trainer.step().loss, trainer.step().loss]
    trainer.save_checkpoint()
    losses += [each.loss for each in quantize.Trainer(graph, IDS, quantize.TrainOptions(**options))]
    assert losses == pytest.approx(whole, rel=1e-3)


@pytest.mark.full
def test_cross_entropy_without_labels_learns_the_next_token(graph):
    ids = np.tile(np.arange(4, 20), (20, 1)) + np.arange(20)[:, None]
    trained = quantize.train(
        graph, ids, 10, loss="cross-entropy", learning_rate=0.03, freeze="0.q", batch_size=8
    )
    before, after = (perplexity(logits_of(quantize.export(each), ids), ids) for each in (graph, trained))
    assert after < 0.8 * before
    ranges = [
        {q.source.name: q.stored_range()[1] for q in quantizers_in(each.graph)} for each in (graph, trained)
    ]
    assert [name for name in ranges[0] if np.array_equal(ranges[0][name], ranges[1][name])] == ["0.q"]


def test_a_script_that_calibrates_anew_resumes_its_checkpoint(graph, tmp_path):
    options = quantize.TrainOptions(2, batch_size=4, checkpoint=tmp_path / "run.ckpt")
    first = quantize.Trainer(graph, IDS, options)
    first.step()
    first.save_checkpoint()
    assert quantize.Trainer(calibrated(optimum_decoder(TINY)), IDS, options).step().step == 2


def test_the_default_batch_holds_512_tokens(graph):
    assert quantize.TrainOptions(1).batch_size_for(open_samples(IDS, signature_for(graph.graph))) == 32


@pytest.mark.full
def test_a_prepared_graph_is_calibrated_before_it_trains(graph):
    prepared = quantize.create_training_graph(optimum_decoder(TINY), weight_bits=4, block_size=32)
    trained = quantize.train(prepared, IDS[:24], 1, learning_rate=0)
    np.testing.assert_equal(integers(trained), integers(graph))


@pytest.mark.full
def test_a_checkpoint_with_batches_of_64_resumes_without_the_flag(graph, tmp_path):
    path = tmp_path / "run.ckpt"
    first = quantize.Trainer(graph, IDS, quantize.TrainOptions(2, batch_size=64, checkpoint=path))
    first.step()
    resumed = quantize.Trainer(graph, IDS, quantize.TrainOptions(2, checkpoint=path))
    assert resumed.step().loss == first.step().loss


def test_a_small_model_trains_all_its_weights(graph, monkeypatch):
    monkeypatch.undo()
    options = quantize.TrainOptions(4, batch_size=8, learning_rate=0.01, validation_data=UNSEEN)
    trainer = quantize.Trainer(graph, IDS, options)
    *_, last = trainer
    trained, wanted = trainer.to_model(best=False), logits_of(optimum_decoder(TINY), UNSEEN)
    error = divergence(wanted, logits_of(quantize.export(trained), UNSEEN))
    assert error == pytest.approx(last.validation_loss, rel=0.1)
    assert any(
        (levels != integers(graph)[name]).any() for name, levels in list(integers(trained).items())[:2]
    )
