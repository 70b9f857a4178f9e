"""Checkpoints and adapters whose tensors are named otherwise than a text-only Llama's."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from halolib import HaloError
from halolib.models.loaders.adapters import Base, read_adapter
from halolib.models.loaders.checkpoint import check_checkpoint
from halolib.models.weights import base_tensors
from halolib.sources.model_config import read_shape
from halolib.sources.tensor_names import TEXT_PREFIXES
from tests import tiny
from tests.models.parity import save_case
from tests.models.test_adapters import configure
from tests.models.test_checkpoint import rewrite
from tests.models.test_families import CASES
from tests.models.test_quantized_checkpoints import SAVED, changed, dequantized, weights_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TRAINED = "base_model.model.model.language_model."
PHI_QKV = "model.layers.0.self_attn.qkv_proj.weight"


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """A multimodal model, and an adapter whose config names whole paths, the tower's among them."""
    folder = tmp_path_factory.mktemp("gemma")
    model = save_case(folder, CASES["gemma3"])
    targets = r".*vision_tower.*q_proj|model\.language_model\.layers\.\d\.self_attn\.[qv]_proj"
    alphas = {"language_model.layers.1.self_attn.v_proj": 40}
    return model, tiny.save_adapter(
        folder / "adapter", model, target_modules=targets, alpha_pattern=alphas
    )


def resaved(adapter, folder, change):
    path = shutil.copytree(adapter, folder / "adapter") / "adapter_model.safetensors"
    save_file({key: tensor.clone() for key, tensor in change(load_file(path)).items()}, path)
    return path.parent


def read(model, adapter):
    return read_adapter(adapter, Base(read_shape(model)), "a")


@pytest.mark.parametrize("prefix", TEXT_PREFIXES)
def test_an_adapter_is_applied_under_each_prefix_without_its_tower(gemma, tmp_path, prefix, caplog):
    model, adapter = gemma
    saved, new = load_file(adapter / "adapter_model.safetensors"), f"base_model.model.{prefix}"
    moved = resaved(adapter, tmp_path, lambda t: {k.replace(TRAINED, new): t[k] for k in t})
    pairs = read(model, moved)
    scales = {(0, "q_proj"): 2, (0, "v_proj"): 2, (1, "q_proj"): 2, (1, "v_proj"): 10}
    assert {place: pair.scale for place, pair in pairs.items()} == scales
    for (layer, name), pair in pairs.items():
        assert pair.b.equal(saved[f"{TRAINED}layers.{layer}.self_attn.{name}.lora_B.weight"])
    (line,) = (record.message for record in caplog.records if record.name.startswith("halolib"))
    assert "skipped base_model.model.model.vision_tower." in line


@pytest.mark.parametrize("module", ["layers.7.self_attn.q_proj", "layers.0.vision_tower.q_proj"])
def test_any_other_key_is_refused_as_it_is_spelled(gemma, tmp_path, module):
    key = f"{TRAINED}{module}.lora_A.weight"
    adapter = resaved(gemma[1], tmp_path, lambda tensors: tensors | {key: torch.ones(4, 64)})
    with pytest.raises(HaloError, match=f"{key} would not be applied"):
        read(gemma[0], adapter)


def test_an_adapter_of_the_tower_alone_is_refused(gemma, tmp_path):
    adapter = resaved(gemma[1], tmp_path, lambda t: {k: t[k] for k in t if "vision" in k})
    with pytest.raises(HaloError, match=r"adapts only .*vision_tower"):
        read(gemma[0], adapter)


def test_only_a_towers_modules_may_be_trained_whole(gemma, tmp_path):
    key = "base_model.model.model.multi_modal_projector.mm_input_projection_weight"
    adapter = resaved(gemma[1], tmp_path, lambda tensors: tensors | {key: torch.ones(16, 64)})
    configure(adapter, modules_to_save=["multi_modal_projector"])
    assert len(read(gemma[0], adapter)) == 4
    configure(adapter, modules_to_save=["multi_modal_projector", "lm_head"])
    with pytest.raises(HaloError, match="modules_to_save"):
        read(gemma[0], adapter)


def test_a_module_deep_in_a_tower_may_be_trained_whole_but_not_its_namesake(gemma, tmp_path):
    def with_norms(*paths):
        whole = {f"{path}.weight": torch.ones(64) for path in paths}
        adapter = resaved(gemma[1], tmp_path / str(len(paths)), lambda tensors: tensors | whole)
        configure(adapter, modules_to_save=["input_layernorm"])
        return adapter

    tower = "base_model.model.model.visual.merger.input_layernorm"
    assert len(read(gemma[0], with_norms(tower))) == 4
    with pytest.raises(HaloError, match=r"layers\.0\.input_layernorm.* trained whole; merge"):
        read(gemma[0], with_norms(tower, f"{TRAINED}layers.0.input_layernorm"))


def test_a_lora_on_the_per_layer_embedding_is_refused_for_its_module(gemma, tmp_path):
    key = f"{TRAINED}embed_tokens_per_layer.lora_embedding_A"
    adapter = resaved(gemma[1], tmp_path, lambda tensors: tensors | {key: torch.ones(4, 64)})
    with pytest.raises(HaloError, match=f"{key} would not be applied: halolib adapts no such"):
        read(gemma[0], adapter)


@pytest.mark.parametrize("prefix", TEXT_PREFIXES[1:])
def test_a_quantized_text_model_loads_from_beside_a_tower(tmp_path, prefix):
    def nest(tensors):
        moved = {k.replace("model.", prefix, 1): tensors[k] for k in tensors if k[0] == "m"}
        tower = {"vision_tower.patch.weight": torch.ones(2, dtype=torch.int8)}
        return {key: None for key in tensors if key[0] == "m"} | moved | tower

    ignored = ["language_model.lm_head", "re:vision_tower.*"]
    nested, plain = (
        weights_of(changed(tmp_path, "ct-w4a16", nest, ignore=ignored)),
        SAVED / "ct-w4a16",
    )
    for part in (dequantized, base_tensors):
        torch.testing.assert_close(part(nested), part(weights_of(plain)), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "axis"), [("ct-w4a16", 0), ("awq", 1)])
def test_fused_quantized_projections_equal_the_separate_ones(tmp_path, name, axis):
    fusions = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}

    def fuse(tensors):
        changes = {key: None for key in tensors if key.endswith(("bias", "_norm.weight"))}
        for fused, parts in fusions.items():
            for key in (key for key in tensors.keys() - changes.keys() if parts[0] in key):
                keys = [key.replace(parts[0], part) for part in parts]
                whole = torch.cat([tensors[k] for k in keys], axis)
                changes |= dict.fromkeys(keys) | {key.replace(parts[0], fused): whole}
        return changes

    path = changed(tmp_path, name, fuse) / "config.json"
    phi = {"model_type": "phi3", "architectures": None}
    path.write_text(json.dumps(json.loads(path.read_text()) | phi))
    fused, separate = (dequantized(weights_of(folder)) for folder in (path.parent, SAVED / name))
    torch.testing.assert_close(fused, separate, rtol=0, atol=0)


def test_a_fused_matrix_that_is_wrong_or_missing_is_named(tmp_path):
    model = save_case(tmp_path, CASES["phi3"])
    for tensor, fault in ((torch.ones(96, 64), r"has shape \[96, 64\]"), (None, "is missing")):
        rewrite(model, lambda _, tensor=tensor: {PHI_QKV: tensor})
        with pytest.raises(HaloError, match=f"{PHI_QKV}.* {fault}"):
            check_checkpoint(model, read_shape(model))


def test_gemma_4_ignores_key_projections_only_where_a_cache_is_shared(tmp_path):
    model = save_case(tmp_path, CASES["gemma4-e2b"])
    shared, other = (f"model.language_model.layers.{n}.self_attn.k_proj.weight" for n in (3, 30))
    check_checkpoint(rewrite(model, lambda _: {shared: torch.ones(64, 64)}), read_shape(model))
    with pytest.raises(HaloError, match=r"no place for the tensor model\.layers\.30\."):
        check_checkpoint(rewrite(model, lambda _: {other: torch.ones(64, 64)}), read_shape(model))
