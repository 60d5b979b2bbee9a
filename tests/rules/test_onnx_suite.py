"""The operator tests of the installed onnx: converted with validation, and run in LiteRT."""

import warnings
from fnmatch import fnmatch

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from support.litert import run_litert

from convkit import convert, load_rules
from convkit.errors import ConvkitError
from convkit.frontend.reader import Model
from convkit.samples.reading import Sample
from convkit.validate import Oracle

RULES = load_rules()
with warnings.catch_warnings(action="ignore"):
    # An expanded case repeats another with the op's function body spelled out.
    CASES = {case.name.removeprefix("test_"): case for case in collect_testcases() if "_expanded" not in case.name}

BOUNDARY_TYPES = {"BOOL", "FLOAT16", "FLOAT", "DOUBLE", *(f"{u}INT{n}" for u in ("", "U") for n in (8, 16, 32, 64))}
RANDOM = ["bernoulli*", "training_dropout", "training_dropout_default*", "training_dropout_mask"]
# By name, the cases that are refused although a file could take their inputs and give their outputs.
NO_RULE, NEEDS_DOUBLES = "no rule converts it", "computes in float64"
REFUSALS = {
    "ada[gm]*": NO_RULE,  # training
    "*momentum*": NO_RULE,
    "image_decoder_*": NO_RULE,
    "bitcast_*float64*": "in native",  # float64 is computed as float32, which has other bits
    "log1p_near_negative_one_float64": NEEDS_DOUBLES,  # and in which this input is -1
    "mod_*float64*": NEEDS_DOUBLES,  # as of timestamps
    "flexattention_double": NEEDS_DOUBLES,
    "mvn_epsilon": NEEDS_DOUBLES,
}
# ONNX Runtime does not give the stated outputs of these either, so its own are expected.
DISPUTED = ["averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True", "sce_small_loss_float32_sum"]


def matches(name, patterns):
    return [pattern for pattern in patterns if fnmatch(name, pattern)]


def fits_a_file(model):
    """A TFLite file has no strings, sequences, optionals or narrow types at its boundary."""
    ports = [*model.graph.input, *model.graph.output]
    return all(onnx.TensorProto.DataType.Name(port.type.tensor_type.elem_type) in BOUNDARY_TYPES for port in ports)


def arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in values]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if fits_a_file(case.model)])
def test_operator(name):
    model, (inputs, outputs) = CASES[name].model, map(arrays, CASES[name].data_sets[0])
    feeds = {port.name: x for port, x in zip(model.graph.input, inputs, strict=True)}
    if refusal := matches(name, REFUSALS):
        with pytest.raises(ConvkitError, match=REFUSALS[refusal[0]]):
            convert(model, rules=RULES, data=feeds)
        return
    if name in DISPUTED:
        outputs = Oracle(Model(model)).completed(Sample(feeds, {})).expected.values()
    for got, want in zip(run_litert(convert(model, rules=RULES, data=feeds).content, inputs), outputs, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if matches(name, RANDOM):
            continue
        if want.dtype.kind != "f":
            np.testing.assert_array_equal(got, want)
        else:
            share = 1e-3 if want.dtype == np.float16 else 1e-5
            largest = float(np.abs(want[np.isfinite(want)]).max(initial=0))
            np.testing.assert_allclose(got, want, rtol=max(1e-3, 10 * share), atol=share * largest + 1e-7)


def test_what_does_not_fit_a_file_is_refused():
    for case in CASES.values():
        if not fits_a_file(case.model):
            with pytest.raises(
                ConvkitError, match=r"cannot take or give|not a tensor|a TFLite file (are|takes) tensors|not supported"
            ):
                convert(case.model, rules=RULES, validate=False)


def test_every_standard_op_on_numbers_has_a_converter_or_a_function_body():
    lacking = {
        schema.name
        for schema in onnx.defs.get_all_schemas()
        if not (schema.domain or schema.deprecated or schema.has_function or schema.has_context_dependent_function)
    } - RULES.converters.keys()
    on_text = {"RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit"}
    assert lacking == on_text | {"ImageDecoder"}
