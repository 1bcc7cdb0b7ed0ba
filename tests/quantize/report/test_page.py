"""The page, in a real browser."""

import html
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import quantize
from quantize.metrics.fidelity import OutputError
from quantize.metrics.latency import Latency
from quantize.report.page import page_of
from quantize.training.history import recall_training, remember_training
from quantize.training.options import TrainReport
from tests.quantize.diagnosis import by_hand
from tests.selection import full_only
from tests.support import normal, parse

HOSTILE = '</title></pre><script>document.title="ran"</script><img src=x onerror="alert(1)">&amp;'


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if chromium is None or driver is None:
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
    flags += ["disable-component-update", "disable-sync", "window-size=1280,900"]
    flags += [f"user-data-dir={tmp_path_factory.mktemp('chromium')}"]
    for flag in flags + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SE_OFFLINE", "true")
        patch.setenv("SE_AVOID_STATS", "true")
        with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
            yield opened


@pytest.fixture
def show(browser, compare):
    """Opens the report, and returns its summary."""

    def show():
        report = compare("--html page.html")
        browser.get(Path("page.html").resolve().as_uri())
        assert browser.get_log("browser") == []
        assert browser.execute_script("return performance.getEntriesByType('resource')") == []
        return report

    return show


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)"
    return browser.execute_script(script, selector)


def deep(count, weak):
    """A chain of layers with rounded weights, in which one has a coarse grid."""
    head = f"g (float[N, 8] x0) => (float[N, 8] x{count})"
    layers = " ".join(
        f'["/blocks.{i}/feed_forward/MatMul"] x{i + 1} = MatMul (x{i}, w{i})' for i in range(count)
    )
    weights = {f"w{i}": np.linalg.qr(normal(i, 8, 8))[0] for i in range(count)}
    steps = {f"s{i}": np.float32(0.2 if i == weak else 0.008) for i in range(count)}
    levels = {f"l{i}": np.rint(weights[f"w{i}"] / steps[f"s{i}"]).astype(np.int8) for i in range(count)}
    restored = " ".join(f"w{i} = DequantizeLinear (l{i}, s{i})" for i in range(count))
    small = parse(f"{head} {{ {restored} {layers} }}", **steps, **levels)
    return parse(f"{head} {{ {layers} }}", **weights), {"x0": normal(999, 8, 8)}, small


@pytest.mark.parametrize("count", [20, full_only(200)])
def test_every_layer_can_be_found(browser, given, show, count):
    weak, find = count * 3 // 4, lambda selector: browser.find_element("css selector", selector)
    given(*deep(count, weak))
    layers = show()["layers"]
    assert texts(browser, "tbody bdi") == list(layers)
    assert texts(browser, "tbody td:nth-child(4)") == [
        f"{each['sqnr_db']:.1f} dB" for each in layers.values()
    ]
    assert [len(texts(browser, each)) for each in ("#network .dot", "figure svg", "#training")] == [
        count,
        count,
        0,
    ]
    heights = browser.execute_script(
        "return [...document.querySelectorAll('.bar')].map(b => b.getBBox().height)"
    )
    assert np.argmax(heights) == weak
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")

    find(f"#network a:nth-of-type({weak + 1}) .column").click()
    assert texts(browser, "tr:target.culprit bdi") == [list(layers)[weak]]
    find("th:nth-child(7) button").click()
    assert texts(browser, "tbody bdi") == sorted(layers, key=lambda name: -layers[name]["damage_share"])
    find("input").send_keys("BLOCKS.17/")
    assert texts(browser, "tbody tr:not([hidden]) bdi") == ["/blocks.17/feed_forward/MatMul"]


def test_names_stay_text_and_histograms_show_what_is_clipped(browser, given, show, monkeypatch):
    model, small = onnx.ModelProto.FromString(by_hand.FLOAT.SerializeToString()), by_hand.quantized()
    model.graph.node[0].name = HOSTILE
    model.graph.node[1].output[0] = model.graph.node[2].input[0] = HOSTILE + "'"
    for each in (model, small):
        each.graph.output[0].name = each.graph.node[-1].output[0] = HOSTILE * 2
    given(model, {"x": by_hand.X}, small)
    report = show()
    assert (browser.title, len(texts(browser, "script, img"))) == ("small.onnx against float.onnx", 1)
    assert texts(browser, "tbody bdi") == [HOSTILE, "second"]
    assert "Calibrate on more samples" in report["advice"]["reasons"][0]
    # So that the name also reaches a rule.
    monkeypatch.setattr("quantize.diagnosis.advice._MUCH_CLIPPED", 1)
    report = show()
    assert texts(browser, "#plan") == [report["advice"]["plan"].rstrip()] != [""]
    assert len(texts(browser, "script, img")) == 1
    assert texts(browser, ".activation figcaption") == ["8-bit, -1.51 to 1.5", "8-bit, 0 to 5.1"]
    outside = (
        "return [...document.querySelectorAll('#layer-1 .outside')].map(path => path.getBBox().width > 0)"
    )
    assert browser.execute_script(outside) == [False, True]


@pytest.mark.parametrize(
    ("error", "milliseconds", "headline"),
    [
        (0.002, 5, "Close to float, faster (0.50 times its time), 25% of its size"),
        (0.01, 10.2, "Noticeably off float, about as fast, 25% of its size"),
        (0.2, 17, "Far from float, slower (1.70 times its time), 25% of its size"),
    ],
)
def test_the_page_opens_with_a_verdict(error, milliseconds, headline):
    errors = {"fine": OutputError("values", 0.0, 0.0), HOSTILE: OutputError("classes", error, 0.0005)}
    report = quantize.CompareReport(
        64, 0.9, 0.04, errors=errors, float_bytes=400, output_bytes=100, latency=Latency(8, 10, milliseconds)
    )
    page = page_of(report, "float.onnx", "small.onnx")
    first = page.split("</h1>")[1].split("</section>")[0]
    assert (f"<h2>{headline}</h2>" in first, "<img" in page) == (True, False)
    assert f"'{HOSTILE}' is {error:.2%} of its variation, give or take 0.05" in html.unescape(first)
    assert "90.00% of the predictions agree, give or take 4.00" in first


def test_the_training_curve_reaches_the_page_through_the_stages(browser, given, show):
    graph = quantize.create_training_graph(by_hand.FLOAT, weight_bits=4)
    graph = quantize.calibrate(graph, {"x": by_hand.X}, calibrator="minmax")
    remember_training(graph, TrainReport(30, "distill", 1, 6, True, {0: 0.5, 10: 0.3, 20: 0.1, 30: 0.2}, 20))
    quantize.save(graph, "trained.onnx")
    given(by_hand.FLOAT, {"x": by_hand.X}, quantize.export("trained.onnx"))
    show()
    place = "return [...document.querySelectorAll('#training circle')].map(dot => dot.cy.baseVal.value)"
    *dots, kept = browser.execute_script(place)
    assert (list(np.argsort(dots)), kept) == ([0, 1, 3, 2], dots[2])


@pytest.mark.parametrize(
    "note", ["", "[]", '{"loss": 1, "losses": {"0": NaN}, "held_out": 1, "best_step": 0}']
)
def test_a_damaged_note_of_training_is_ignored(note):
    model = quantize.load(by_hand.FLOAT)
    model.metadata_props["onnx_qat.training"] = note
    assert recall_training(model) is None
