import numpy as np
import pytest

from quantize import QuantizeError
from quantize.graph.labels import LabelLayout
from quantize.graph.roles import Head


def layout_of(scores, labels, activation=None):
    head = Head("y", "y", "y", activation)
    span = (labels.min(), labels.max()) if labels.dtype.kind == "i" else None
    return head, LabelLayout.of(head, scores, labels, span)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((6, 4), 1), ((6, 4, 1, 1), 1), ((6, 7, 4), 2), ((6, 4, 4), 2), ((6, 4, 4, 4), 1), ((6, 5, 5, 3), 3)],
)
def test_the_class_axis_is_found(shape, axis):
    scores = np.random.default_rng(0).standard_normal(shape)
    labels = np.squeeze(scores.argmax(axis))
    head, layout = layout_of(scores, labels)
    assert layout.hits(head, scores, labels).tolist() == [True] * labels.size
    np.testing.assert_array_equal(layout.dense(labels, shape), scores == scores.max(axis, keepdims=True))


def test_ignored_positions_count_for_nothing():
    scores, labels = np.eye(3)[None], np.array([[0, -100, 1]])
    head, layout = layout_of(scores, labels)
    assert layout.hits(head, scores, labels).tolist() == [True, False]


@pytest.mark.parametrize(
    ("activation", "wanted"), [(None, [True, False, False]), ("Sigmoid", [True, True, False])]
)
def test_one_score_is_a_yes_or_no(activation, wanted):
    scores, labels = np.array([[0.9], [0.2], [0.7]]), np.array([1, 0, 0])
    head, layout = layout_of(scores, labels, activation)
    assert layout.hits(head, scores, labels).tolist() == wanted


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([0, -1], "from -1"),
        ([0, 3], "classes 0 to 2"),
        ([[0, 1]] * 2, "do not fit"),
        ([[0.5, 2.0, 0]] * 2, "0 to 1"),
    ],
)
def test_labels_that_do_not_fit(labels, cause):
    with pytest.raises(QuantizeError, match=cause):
        layout_of(np.zeros((2, 3)), np.array(labels))
