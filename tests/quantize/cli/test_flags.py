"""The flags, the option classes and the signatures of the public functions say the same."""

import inspect
from dataclasses import MISSING, fields
from typing import Annotated, get_args, get_origin

import pytest

import quantize
from quantize.calibration.options import CalibrateOptions
from quantize.cli.arguments import parse_arguments
from quantize.data import DataOptions
from quantize.pipeline.gate import GateOptions
from quantize.targets.options import ExportOptions, RewriteOptions
from quantize.training.options import TrainOptions

# For each stage: its command with the flags that it requires, its function, and its classes of options.
STAGES = {
    "prepare": ("prepare m -o o", quantize.create_training_graph, [RewriteOptions]),
    "calibrate": ("calibrate g --data d -o o", quantize.calibrate, [CalibrateOptions, DataOptions]),
    "train": ("train g --data d -o o --steps 7", quantize.train, [TrainOptions, DataOptions]),
    "export": ("export g -o o", quantize.export, [ExportOptions]),
    "quantize": (
        "quantize m -o o",
        quantize.quantize_model,
        [RewriteOptions, CalibrateOptions, TrainOptions, GateOptions, ExportOptions, DataOptions],
    ),
}
ONLY_IN_THE_COMMAND = {"command", "version", "json", "external_data"}
ONLY_IN_PYTHON = {"callbacks", "communicator", "metric", "preprocess"}
NOT_OPTIONS = {"model", "graph", "data", "output", "threads", "device", "communicator"}


def parameters_of(function):
    return inspect.signature(function).parameters


@pytest.mark.parametrize("stage", STAGES)
def test_a_command_has_its_functions_arguments_and_defaults(stage):
    line, function, _ = STAGES[stage]
    flags, parameters = vars(parse_arguments(line.split())), parameters_of(function)
    # All commands that read data share its group of flags.
    unused = {"label_output"} if stage == "calibrate" else set()
    unused |= set() if stage == "quantize" else {"output"}
    assert flags.keys() - ONLY_IN_THE_COMMAND - unused == parameters.keys() - ONLY_IN_PYTHON
    for name in flags.keys() & parameters.keys() - {"output"}:
        default = parameters[name].default
        if default is not inspect.Parameter.empty:
            assert flags[name] == (list(default) if isinstance(default, tuple) else default), name


@pytest.mark.parametrize("stage", STAGES)
def test_a_function_has_the_fields_of_its_options_with_their_types_and_defaults(stage):
    _, function, classes = STAGES[stage]
    # Rules come from a plan file, the model's file from the model, and `prepare` writes no format.
    left_out = {"rules", "model_file"} | ({"format"} if stage == "prepare" else set())
    options = [field for each in classes for field in fields(each) if field.name not in left_out]
    parameters = parameters_of(function)
    assert {field.name for field in options} == parameters.keys() - NOT_OPTIONS
    for field in options:
        kind = get_args(field.type)[0] if get_origin(field.type) is Annotated else field.type
        assert parameters[field.name].annotation == kind, field.name
        assert field.default is MISSING or parameters[field.name].default == field.default, field.name


@pytest.mark.parametrize("stage", ["prepare", "calibrate", "train", "export"])
def test_the_docstring_names_every_argument(stage):
    function = STAGES[stage][1]
    assert not [name for name in parameters_of(function) if name not in function.__doc__]


def test_values_are_read_by_the_type_of_their_field():
    flags = (
        "--weight-bits 4 --float8 --skip a --skip b --learning-rate 1e-3 --teacher t.onnx --batch-norm live"
    )
    parsed = parse_arguments(f"quantize m --data d -o o {flags}".split())
    assert (parsed.weight_bits, parsed.float8, parsed.skip) == (4, True, ["a", "b"])
    assert (parsed.learning_rate, parsed.teacher.suffix, parsed.batch_norm) == (0.001, ".onnx", "live")
    assert parse_arguments(STAGES["quantize"][0].split()).skip == []
