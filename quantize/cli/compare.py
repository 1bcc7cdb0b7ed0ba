"""The command `compare`."""

from argparse import ArgumentParser, Namespace

from quantize.cli.writing import bytes_of
from quantize.comparison import CompareOptions, compare_models
from quantize.data import ImageOptions, open_samples
from quantize.files import open_model
from quantize.options import check_count
from quantize.progress import Progress
from quantize.report import Summary
from rewrites.loading import source_files
from rewrites.values import required_inputs


def compare_flags(parser: ArgumentParser) -> None:
    """The flags that only `compare` takes."""


def compare(arguments: Namespace, progress: Progress) -> Summary:
    check_count("the number of threads", arguments.threads, 0)
    output_bytes = bytes_of(source_files(open_model(arguments.quantized)))
    model = open_model(arguments.float)
    summary = Summary(float_bytes=bytes_of(source_files(model)), output_bytes=output_bytes)
    samples = open_samples(
        arguments.data, required_inputs(model.graph), ImageOptions(arguments.mean, arguments.std)
    )
    options = CompareOptions(arguments.label_output, threads=arguments.threads)
    indices = list(range(len(samples)))
    summary.comparison = compare_models(model, arguments.quantized, samples, indices, options, progress)
    return summary
