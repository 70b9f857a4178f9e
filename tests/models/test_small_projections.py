"""Routers, gates and per-layer inputs' matrices run in 16 bits, however they are stored."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from halolib.architectures.formats import NAMED_FORMATS
from halolib.models.loaders.checkpoint import check_checkpoint
from halolib.models.loaders.unpacking import read_dequantized
from halolib.ops.quantized import quantize
from halolib.sources.model_config import read_shape
from tests import tiny
from tests.models.parity import ADAPTERS, assert_served, save_case
from tests.models.quantized.write_checkpoints import WRITERS, weight_hash
from tests.models.test_checkpoint import rewrite
from tests.models.test_families import CASES
from tests.models.test_quantized_checkpoints import SAVED
from tests.models.test_recurrent import TEXT
from tests.text.tokenizers_on_disk import edit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
GEMMA, QWEN = CASES["gemma4-e2b"], {"model_type": "qwen3_5", "text_config": TEXT}
FP8_WEIGHTS = {"type": "float", "num_bits": 8, "strategy": "channel"}


def save_quantized(model, folder, ignored):
    """Save the text model's linear modules in FP8, and round `model`'s own to the same values."""
    stored, rounded = {}, {}
    for path in model.glob("*.safetensors"):
        for name, weight in load_file(path).items():
            linear = "language_model" in name and weight.ndim == 2 and "embed_tokens" not in name
            if linear and not re.match(ignored, name):
                values, scales, _ = quantize(weight, NAMED_FORMATS["fp8"])
                stored |= {name: values, f"{name}_scale": scales}
                rounded[name] = values.float() * scales
    rewrite(model, lambda _: rounded)
    scheme = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": FP8_WEIGHTS}},
        "ignore": ["lm_head", f"re:{ignored}"],
    }
    edit(shutil.copytree(model, folder) / "config.json", quantization_config=scheme)
    return rewrite(folder, lambda _: stored)


@pytest.mark.parametrize(
    ("settings", "ignored", "quantized"),
    [(GEMMA, ".*vision", True), (GEMMA, ".*per_layer", False), (QWEN, ".*visual", True)],
    ids=["gemma4", "gemma4-ignored", "qwen3.5"],
)
def test_a_quantized_checkpoint_equals_peft(tmp_path, settings, ignored, quantized):
    model = save_case(tmp_path, settings)
    published = save_quantized(model, tmp_path / "fp8", ignored)
    shape = read_shape(published)
    assert len(check_checkpoint(published, shape).small) == quantized * len(shape.small_projections)
    first, second = (tiny.save_adapter(tmp_path / f"a{i}", model, i, **ADAPTERS[i]) for i in (0, 1))
    adapters = [first, None, second]
    oracles = [tiny.oracle(model, adapter) for adapter in adapters]
    assert_served(published, adapters, oracles=oracles, tokens=2)


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_is_dequantized_as_by_its_library(name):
    matrices = check_checkpoint(SAVED / name, read_shape(SAVED / name)).matrices
    cpu = torch.device("cpu")
    hashes = {key: weight_hash(read_dequantized(matrix, cpu)) for key, matrix in matrices.items()}
    assert hashes == json.loads((SAVED / name / "dequantized.json").read_text())["sha256"]
