import io

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError

from rewrites.errors import QuantizeError
from rewrites.loading import load_model
from rewrites.model_reader import read_model
from rewrites.saving import save_model
from tests.support import as_proto, initializers, normal, parse


def large_model():
    weights = {"w": normal(0, 64, 64), "small": normal(1, 64), "half": normal(2, 4096).astype(np.float16)}
    model = parse(
        "g (float[N, 64] x) => (float[N, 64] y) { a = MatMul (x, w) y = Add (a, small) }", **weights
    )
    model.graph.initializer.append(
        onnx.helper.make_tensor("packed", onnx.TensorProto.INT4, [9000], b"\x21" * 4500, raw=True)
    )
    model.graph.initializer.append(
        onnx.helper.make_tensor("listed", onnx.TensorProto.FLOAT, [2000], range(2000))
    )
    model.doc_string = "long " * 2000
    return model


def test_the_streaming_reader_agrees_with_protobuf():
    content = large_model().SerializeToString()
    model, weights = read_model(io.BytesIO(content), len(content))
    assert weights.keys() == {"w", "half"}
    for tensor in model.graph.initializer:
        if tensor.name in weights:
            tensor.raw_data = weights[tensor.name].tobytes()
    assert model == large_model()


def test_a_file_cut_anywhere_is_refused(tmp_path):
    content = large_model().SerializeToString()
    for size in [*range(0, len(content), 997), len(content) - 1]:
        (tmp_path / "cut.onnx").write_bytes(content[:size])
        with pytest.raises(QuantizeError, match="truncated or not an ONNX model"):
            load_model(tmp_path / "cut.onnx")


def test_noise_is_no_model():
    for seed in range(50):
        with pytest.raises(DecodeError):
            read_model(io.BytesIO(np.random.default_rng(seed).bytes(9000)), 9000)


@pytest.mark.parametrize("external_data", [False, True])
def test_weights_survive_a_round_trip(tmp_path, external_data):
    save_model(load_model(large_model()), tmp_path / "model.onnx", external_data)
    assert len(list(tmp_path.iterdir())) == 1 + external_data
    np.testing.assert_equal(initializers(load_model(tmp_path / "model.onnx")), initializers(large_model()))


def test_a_failed_save_leaves_the_old_file(tmp_path):
    def veto(draft):
        raise QuantizeError("no")

    (tmp_path / "model.onnx").write_text("old")
    with pytest.raises(QuantizeError):
        save_model(load_model(large_model()), tmp_path / "model.onnx", external_data=True, inspect=veto)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"model.onnx": "old"}


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("../w.bin", "outside"),
        ("{}/w.bin", "outside"),
        ("link", "outside"),
        ("gone", "missing"),
        ("short", "truncated"),
    ],
)
def test_external_data_must_lie_whole_in_the_models_folder(tmp_path, location, cause):
    folder, model = tmp_path / "folder", large_model()
    folder.mkdir()
    weight = model.graph.initializer[0]
    (tmp_path / "w.bin").write_bytes(weight.raw_data)
    (folder / "short").write_bytes(weight.raw_data[:-4])
    (folder / "link").symlink_to(tmp_path / "w.bin")
    onnx.external_data_helper.set_external_data(weight, location.format(tmp_path))
    weight.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(QuantizeError, match=cause):
        load_model(folder / "model.onnx")


def cached_model(folder, location="w.data"):
    """A model as a Hugging Face cache holds it."""
    model, snapshot = large_model(), folder / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    (folder / "blobs").mkdir()
    weight = model.graph.initializer[0]
    for place in ("blobs/b2", "private"):
        (folder / place).write_bytes(weight.raw_data)
    onnx.external_data_helper.set_external_data(weight, location)
    weight.ClearField("raw_data")
    (folder / "blobs" / "a1").write_bytes(model.SerializeToString())
    for name, place in {"model.onnx": "blobs/a1", "w.data": "blobs/b2", "escape": "private"}.items():
        (snapshot / name).symlink_to(f"../../{place}")
    return snapshot / "model.onnx"


def test_a_model_in_a_hugging_face_cache_opens(tmp_path):
    np.testing.assert_equal(initializers(load_model(cached_model(tmp_path))), initializers(large_model()))


@pytest.mark.parametrize("location", ["escape", "../../blobs/b2", "../../private"])
def test_data_cannot_escape_from_a_cache(tmp_path, location):
    with pytest.raises(QuantizeError, match="outside"):
        load_model(cached_model(tmp_path, location))


def test_text_that_is_not_utf8_is_escaped_except_in_the_interface(tmp_path):
    text = "g (float[cafe1, 64] x_in) => (float[cafe1, 64] y) { [cafe2] y = MatMul (x_in, cafe3) }"
    model = parse(text, cafe3=normal(0, 64, 64))
    model.producer_name = "cafe4"
    content, path = model.SerializeToString().replace(b"cafe", b"caf\xe9"), tmp_path / "model.onnx"
    path.write_bytes(content)
    mended = as_proto(load_model(path))
    assert (mended.graph.node[0].name, mended.producer_name) == (r"caf\xe92", r"caf\xe94")
    np.testing.assert_equal(initializers(mended), {r"caf\xe93": normal(0, 64, 64)})
    path.write_bytes(content.replace(b"x_in", b"x\xe9in"))
    with pytest.raises(QuantizeError, match="not UTF-8"):
        load_model(path)


def calling_chain(depth, calls, last="Neg"):
    """Functions that each call the next one `calls` times."""
    functions = ""
    for level in range(depth):
        callee = f"local.F{level + 1}" if level + 1 < depth else last
        nodes = " ".join(f"t{i + 1} = {callee} (t{i})" for i in range(calls))
        functions += '<domain: "local", opset_import: ["": 17, "local": 1]>'
        functions += f"F{level} (t0) => (t{calls}) {{ {nodes} }}\n"
    return parse("g (float[1] x) => (float[1] y) { y = local.F0 (x) }\n" + functions)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda: calling_chain(12, 10), "the limit is 1,000,000"),
        (lambda: calling_chain(17, 1), "the limit is 16"),
        (lambda: calling_chain(2, 1, last="local.F0"), "calls itself"),
        (lambda: parse("g (float[1] x) => (float[1] y) { a = Add (x, y) y = Neg (a) }"), "cycle"),
        (
            lambda: parse("g (float[1] x) => (float[1] y) { y = Add (x, ghost) }"),
            "'ghost', which nothing defines",
        ),
        (lambda: b"bytes", "not bytes"),
    ],
)
def test_models_that_cannot_be_worked_on(model, cause):
    with pytest.raises(QuantizeError, match=cause):
        load_model(model())


def test_a_model_at_the_limit_of_nesting_loads():
    assert len(as_proto(load_model(calling_chain(16, 1))).functions) == 16
