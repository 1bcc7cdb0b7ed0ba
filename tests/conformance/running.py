"""Exports a row of the table, and measures outputs against its float model."""

from dataclasses import dataclass

import numpy as np
import onnx

import quantize
from quantize.graph.files import open_model
from quantize.planning.rewriter import make_plan
from quantize.targets.options import RewriteOptions
from tests.support import plain_session, sqnr_db

_UNSEEN = 8


@dataclass
class Trial:
    """An export, with batches that it was not calibrated on."""

    source: onnx.ModelProto
    path: object
    batches: list[dict[str, np.ndarray]]

    @classmethod
    def of(cls, row, path, **options):
        source, data = row.build()
        seen = {name: x[_UNSEEN:] for name, x in data.items()}
        exported = quantize.quantize_model(source, seen, threads=1, skip_runtime_check=True, **options)
        quantize.save(exported, path)
        size = source.graph.input[0].type.tensor_type.shape.dim[0].dim_value or _UNSEEN
        return cls(
            source, path, [{k: x[i : i + size] for k, x in data.items()} for i in range(0, _UNSEEN, size)]
        )

    @property
    def shapes(self):
        return {name: x.shape for name, x in self.batches[0].items()}

    def in_onnxruntime(self, model=None, **settings):
        session = plain_session(model or self.path, **settings)
        names = [y.name for y in session.get_outputs()]
        return [dict(zip(names, session.run(None, batch), strict=True)) for batch in self.batches]

    def sqnr_db(self, outputs, wanted=None):
        """That of the worst float output, against the float model's unless others are given."""
        wanted = wanted or self.in_onnxruntime(self.source, optimize=False)
        figures = []
        for name in wanted[0]:
            assert [each[name].shape for each in outputs] == [each[name].shape for each in wanted]
            pair = [np.concatenate([each[name].ravel() for each in side]) for side in (wanted, outputs)]
            figures += [sqnr_db(*pair)] if pair[0].size and pair[0].dtype.kind == "f" else []
        return min(figures)


def float_operators(row, target):
    """The types of the operators that the plan leaves in float."""
    plan = make_plan(open_model(row.build()[0]), RewriteOptions(target=target)).plan
    return sorted({node.op_type for node in plan.left_float})
