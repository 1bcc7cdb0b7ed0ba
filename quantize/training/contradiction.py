"""Whether the float model plainly contradicts the labels, which a merely weak model does not."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantize.data import Samples
from quantize.graph.labels import LabelLayout
from quantize.graph.roles import Head, Roles
from quantize.runtime.backend import Backend
from quantize.training.teacher import Teacher
from rewrites.errors import QuantizeError
from rewrites.loading import ModelSource
from rewrites.values import Array

_MOST_SAMPLES = 512
# Evidence is plain if luck would give it less often than this.
_SIGNIFICANCE = 1e-3
# Another numbering must gain this share of the samples, since a sound model also confuses a few classes.
_LEAST_GAIN = 0.05
# On a scale from chance at 0 to a perfect score at 1, guessing stays below the first, and a weak model
# reaches the second.
_GUESSING, _WEAK = 0.03, 0.1
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}


@dataclass(frozen=True)
class Answers:
    """The label and the predicted class of some samples, out of this many `classes`."""

    labels: Array
    predictions: Array
    classes: int


def contradiction(
    model: ir.Model,
    samples: Samples,
    label_output: str | None,
    backend: Backend,
    teacher: ModelSource | None = None,
) -> str | None:
    """Say why the labels are not the classes of the graph's float model, or of `teacher`. None if they may be.

    Labels that do not fit the output raise an error, unless they are guessed, or only the numbers of folders.
    """
    head = Roles.of(model.graph).labelled_head(label_output)
    if head is None or not samples.labelled:
        return None
    folders = samples.class_folders
    if folders and all(name.lower() in _SPLITS for name in folders):
        return f"the folders {_some(folders)} are splits of a data set, and not classes"
    answers = _answers(model, head, samples, Teacher(model, [head], backend, teacher, marks_padding=False))
    if answers is None and not folders:
        return f"the values of '{samples.guessed_key}' do not fit the output '{head.name}'"
    if answers is None:
        return (
            f"the {len(folders)} folders {_some(folders)} do not fit the classes of the output '{head.name}'"
        )
    return cause_in(answers, folders)


def cause_in(answers: Answers, folders: Sequence[str] = ()) -> str | None:
    """Return what the answers plainly show to be wrong with the labels. `folders` names each label's folder."""
    labels, predictions = answers.labels, answers.predictions
    if not len(labels):
        return None
    hits = predictions == labels
    score = f"the float model agrees with {hits.sum()} of {len(hits)} labels"
    if folders and all(name.isdecimal() for name in folders):
        by_name = predictions == np.array([int(name) for name in folders])[labels]
        if _is_plain_gain(by_name, hits):
            return (
                f"{score}, but with {by_name.sum()} of the folders' names: folders are numbered from 0 in text "
                f"order ({_some(folders)}), so pad the names with zeros and add any that are missing"
            )
    if _is_plain_gain(_hits_if_renumbered(answers), hits):
        mistakes = Counter(zip(labels[~hits].tolist(), predictions[~hits].tolist(), strict=True))
        (label, prediction), _ = mistakes.most_common(1)[0]
        called = f"the folder '{folders[label]}' (label {label})" if folders else f"the label {label}"
        return (
            f"{score}, which are in another order than its classes: it takes {called} for class {prediction}"
        )
    if _is_guessing(answers):
        return f"{score}, which is no better than chance: they are not its classes, or the inputs are prepared wrongly"
    return None


def _answers(model: ir.Model, head: Head, samples: Samples, teacher: Teacher) -> Answers | None:
    """Take one position of each sample, as its tokens or pixels are not independent. None if labels do not fit."""
    roles, rng = Roles.of(model.graph), np.random.default_rng(0)
    layout, classes, pairs = None, 2, []
    labels: Array
    predictions: Array
    for batch in samples.batches(samples.shuffled(_MOST_SAMPLES), 1):
        assert batch.labels is not None
        (scores,) = teacher.outputs(replace(batch, places=()))
        try:
            fitting = LabelLayout.of(head, scores, batch.labels, samples.label_range)
        except QuantizeError:
            if samples.class_folders or samples.guessed_key:
                return None
            raise
        layout = layout or fitting
        wanted = layout.dense(batch.labels, scores.shape)
        real = roles.real_positions(batch.inputs, scores)
        counted = np.broadcast_to(True if real is None else real, scores.shape)
        if layout.axis is None:
            labels, predictions = wanted > 0.5, scores > (0.5 if head.activation else 0.0)
        else:
            labels, predictions = wanted.argmax(layout.axis), scores.argmax(layout.axis)
            counted, classes = (counted & (wanted > 0)).any(layout.axis), scores.shape[layout.axis]
        positions = np.flatnonzero(np.atleast_1d(counted)[batch.real_rows])
        for position in rng.choice(positions, min(batch.count, len(positions)), replace=False):
            pairs.append((labels.flat[position], predictions.flat[position]))
    labels, predictions = np.array(pairs, np.int64).reshape(-1, 2).T
    return Answers(labels, predictions, classes)


def _hits_if_renumbered(answers: Answers) -> Array:
    """Return which predictions are right if each label stands for the class that the other samples suggest.

    A sample has no say in its own label, or any labels would fit once there are more classes than samples. A label
    moves to another class only if that gains more than both had, so a rare class is not merged into a common one.
    """
    pairs = list(zip(answers.labels.tolist(), answers.predictions.tolist(), strict=True))
    counts, hits = Counter(pairs), []
    for label, prediction in pairs:
        counts[label, prediction] -= 1
        gains = {label: 0} | {
            other: count - counts[label, label] - counts[other, other]
            for (source, other), count in counts.items()
            if source == label != other
        }
        hits.append(max(gains, key=gains.__getitem__) == prediction)
        counts[label, prediction] += 1
    return np.array(hits)


def _is_plain_gain(better: Array, hits: Array) -> bool:
    """This is McNemar's exact test, on the samples that only one of two numberings gets right."""
    won, lost = int((better & ~hits).sum()), int((hits & ~better).sum())
    return won - lost >= _LEAST_GAIN * len(hits) and _at_most(lost, won + lost, 0.5) < _SIGNIFICANCE


def _is_guessing(answers: Answers) -> bool:
    """Whether the accuracy is about that of chance or lower, on enough samples to rule out a weak model."""
    labels, predictions = answers.labels, answers.predictions
    # Where classes are of unlike sizes, shuffled labels may score less than a uniform guess.
    chance = min(1 / answers.classes, float(np.equal.outer(labels, predictions).mean()))
    guessing, weak = (chance + share * (1 - chance) for share in (_GUESSING, _WEAK))
    right = int((labels == predictions).sum())
    return right < guessing * len(labels) and _at_most(right, len(labels), weak) < _SIGNIFICANCE


def _at_most(successes: int, trials: int, p: float) -> float:
    """This is the binomial distribution function."""
    return sum(math.comb(trials, k) * p**k * (1 - p) ** (trials - k) for k in range(successes + 1))


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(f"'{name}'" for name in names[:4])
    return f"{shown}, ..." if len(names) > 4 else shown
