"""The report as one HTML page that needs no other file and no network."""

import base64
import hashlib
import importlib.resources

from quantize.diagnosis.advice import Advice
from quantize.diagnosis.findings import Diagnosis, LayerFindings
from quantize.diagnosis.histograms import LevelHistogram
from quantize.metrics.latency import Latency
from quantize.report.charts import histogram_chart, network_chart, text, training_chart
from quantize.report.compare import CompareReport, decibels, percent
from rewrites.errors import quoted

_WIDTH, _TRAINING_WIDTH = 1160, 340
# This maps each heading to whether the worst layers have the largest numbers, or to None if it has no numbers.
_COLUMNS = {"#": False, "Layer": None, "Runs in": None, "SQNR": False, "Clipped": True, "Alone": False}
_COLUMNS |= {"Damage": True, "Tensors and their grids": None}
_VERDICTS = {
    "close": "Close to float",
    "noticeable": "Noticeably off float",
    "far": "Far from float",
    None: "Not measured",
}
# Two timings on a busy machine differ by about this much.
_SAME_SPEED = 1.05
_LEGEND = """<p class="note"><b>SQNR</b> includes the errors of earlier layers. <b>Alone</b> is the SQNR at the output
if only this layer is quantized, and <b>Damage</b> is its share of the errors that all layers make alone.
Histograms show the float model's
<b class="weight">weights</b> and <b class="activation">activations</b> on a log scale, over the shaded grid, and what
that <b class="bad">clips</b>.</p>"""


def page_of(report: CompareReport, float_name: str, quantized_name: str) -> str:
    style, script = (
        importlib.resources.files("quantize.report").joinpath(name).read_text(encoding="utf-8")
        for name in ("page.css", "page.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    found = report.diagnosis or Diagnosis()
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<title>{text(quantized_name)} against {text(float_name)}</title><style>{style}</style></head>
<body><main>
<h1>{text(quantized_name)} <span>against {text(float_name)}</span></h1>
{_verdict(report)}
<dl class="figures">{_figures(report, found)}</dl>
{_charts(report, found)}
{_advice(report.advice) if report.advice else ""}
{_layers(found) if found.layers else ""}
</main><script>{script}</script></body></html>
"""


def _verdict(report: CompareReport) -> str:
    sentences = []
    if report.errors:
        name, worst = max(report.errors.items(), key=lambda pair: (pair[1].is_far, pair[1].excess))
        margin = f"give or take {100 * worst.uncertainty:.2f}"
        sentences.append(f"The error of '{name}' is {worst.error:.2%} of its variation, {margin}.")
    if report.agreement is not None:
        margin = f"give or take {100 * (report.agreement_uncertainty or 0):.2f}"
        sentences.append(f"{report.agreement:.2%} of the predictions agree, {margin}.")
    if report.passed is False:
        sentences.append(f"That misses the gate of {report.min_agreement:.2%}.")
    size = f"{report.output_bytes / report.float_bytes:.0%} of its size"
    headline = ", ".join(filter(None, (_VERDICTS[report.verdict], _speed(report.latency), size)))
    tone = "far" if report.passed is False else report.verdict or ""
    return f'<section id="verdict" class="{tone}"><h2>{headline}</h2><p>{text(" ".join(sentences))}</p></section>'


def _speed(latency: Latency | None) -> str | None:
    if latency is None:
        return None
    if latency.ratio > _SAME_SPEED:
        return f"slower ({latency.ratio:.2f} times its time)"
    return (
        f"faster ({latency.ratio:.2f} times its time)" if latency.ratio < 1 / _SAME_SPEED else "about as fast"
    )


def _figures(report: CompareReport, found: Diagnosis) -> str:
    time, figures = report.latency, []
    if report.agreement is not None:
        figures.append(("Agreement", percent(report.agreement, 2), f"on {report.samples:,} samples"))
    if report.cosine is not None:
        figures.append(("Cosine", f"{report.cosine:.4f}", f"on {report.samples:,} samples"))
    if report.accuracy is not None:
        figures.append(
            ("Accuracy", percent(report.accuracy, 2), f"float: {percent(report.float_accuracy, 2)}")
        )
    elif report.labels_ignored is not None:
        figures.append(("Accuracy", "not measured", report.labels_ignored))
    if report.sqnr_db:
        name, db = min(report.sqnr_db.items(), key=lambda pair: float("-inf") if pair[1] is None else pair[1])
        heading = "SQNR" if len(report.sqnr_db) == 1 else "Lowest SQNR"
        figures.append((heading, "not finite" if db is None else decibels(db), f"of {name}"))
    size, _, share = dict(report.as_summary().as_lines())["Size"].partition(", ")
    figures.append(("Size", size, share))
    if time is not None:
        against = f"{time.ratio:.0%} of float, batch {time.batch_size}"
        figures.append(("Latency", f"{time.quantized_ms:.2f} ms", against))
    if found.layers:
        figures.append(
            ("In integers", f"{sum(bool(x.integer) for x in found.layers)} of {len(found.layers)}", "layers")
        )
    return "".join(
        f"<div><dt>{heading}</dt><dd><b>{figure}</b>{text(note)}</dd></div>"
        for heading, figure, note in figures
    )


def _charts(report: CompareReport, found: Diagnosis) -> str:
    width, sections = _WIDTH - (_TRAINING_WIDTH + 50 if report.training else 0), ""
    if found.layers:
        chart = network_chart(found.layers, {each.name for each in found.culprits()}, width)
        sections += f'<section id="network" style="flex-grow:{width}"><h2>Error along the network</h2>{chart}</section>'
    if report.training:
        width = _TRAINING_WIDTH if found.layers else _WIDTH
        chart = training_chart(report.training, width)
        sections += f'<section id="training" style="flex-grow:{width}"><h2>Training</h2>{chart}</section>'
    return f'<div class="charts">{sections}</div>'


def _advice(advice: Advice) -> str:
    reasons = "".join(f"<li>{text(reason)}</li>" for reason in advice.reasons)
    snippets = ""
    for key, title, content in (
        ("plan", "Rules for <code>--plan FILE</code>", advice.plan),
        ("flags", "Flags for <code>onnx-qat quantize</code>", " ".join(advice.flags)),
        ("remove", "Flags to leave out", " ".join(advice.remove_flags)),
    ):
        lines = "\n".join(map(text, content.splitlines()))
        snippets += f'<div><h3>{title}</h3><pre id="{key}">{lines}</pre></div>' if content else ""
    return f'<section id="advice"><div><h2>Advice</h2><ul>{reasons}</ul></div>{snippets}</section>'


def _layers(found: Diagnosis) -> str:
    headings = "".join(
        f"<th>{heading}</th>"
        if falling is None
        else f'<th class="number"><button data-order="{-1 if falling else 1}">{heading}</button></th>'
        for heading, falling in _COLUMNS.items()
    )
    culprits = {each.name for each in found.culprits()}
    rows = "\n".join(_row(number, each, each.name in culprits) for number, each in enumerate(found.layers, 1))
    unmatched = f'<p class="note">The float model has no match for {text(quoted(found.unmatched))}.</p>'
    return f"""<section id="layers"><header><h2>Layers <span>measured on {found.samples} samples</span></h2>
<input type="search" placeholder="Filter by name or type" aria-label="Filter by name or type"></header>
{_LEGEND}{unmatched if found.unmatched else ""}
<table><thead><tr>{headings}</tr></thead><tbody>{rows}</tbody></table></section>"""


def _number(value: float | None, shown: str) -> str:
    return f'<td class="number" data-value="{"" if value is None else value}">{shown}</td>'


def _row(number: int, layer: LayerFindings, is_culprit: bool) -> str:
    notes = [layer.op_type]
    if layer.tensors:
        notes.append(layer.widths)
    if layer.rescaled:
        notes.append("rescaled")
    about = " · ".join(notes)
    name = text(layer.name).replace("/", "/<wbr>")
    meter = f'<i class="meter"><i style="width:{layer.damage_share or 0:.1%}"></i></i>'
    cells = (
        _number(number, str(number)),
        f'<td class="name"><bdi>{name}</bdi><small>{text(about)}</small></td>',
        f'<td><span class="{"integer" if layer.integer else "float"}">{layer.runs_in}</span>'
        f"<small>{text(layer.kernel or '')}</small></td>",
        _number(layer.sqnr_db, decibels(layer.sqnr_db)),
        _number(layer.clipped, percent(layer.clipped, 2)),
        _number(layer.damage_db, decibels(layer.damage_db)),
        _number(layer.damage_share, percent(layer.damage_share) + meter),
        f'<td class="tensors"><div>{"".join(map(_tensor, layer.tensors))}</div></td>',
    )
    row_class = "culprit" if is_culprit else ""
    return f'<tr id="layer-{number}" class="{row_class}">{"".join(cells)}</tr>'


def _tensor(histogram: LevelHistogram) -> str:
    kind = "float8" if histogram.is_float8 else f"{histogram.bits}-bit"
    role = "weight" if histogram.is_weight else "activation"
    caption = f"{kind} weight" if histogram.is_weight else kind
    ends = "" if histogram.ends is None else ", {:.3g} to {:.3g}".format(*histogram.ends)
    tip = f"{text(histogram.tensor)}: {percent(histogram.clipped, 2)} clipped"
    return (
        f'<figure class="{role}" title="{tip}">{histogram_chart(histogram)}'
        f"<figcaption>{caption}{ends}</figcaption></figure>"
    )
