"""Read PEFT's adapter_config.json: which modules an adapter targets, at what rank and scale.

Options are allowlisted, so one that a later PEFT adds is refused if it is switched on.
"""

import json
import math
import re
from collections.abc import Collection

from halolib.architectures.modules import saved_modules
from halolib.architectures.shapes import EMBEDDING, HEAD, ModelShape, Place
from halolib.sources.expert_targets import Target, in_mixture, mixture_targets
from halolib.sources.patterns import Patterns
from halolib.sources.settings import Settings
from halolib.sources.tensor_names import TEXT_PREFIXES, in_tower, unwrapped, with_prefix

MERGE_INSTEAD = "merge the adapter into its base model (PEFT's merge_and_unload) and serve that"

# fmt: off
_APPLIED = frozenset({
    "peft_type", "task_type", "init_lora_weights", "r", "lora_alpha", "use_rslora", "rank_pattern",
    "alpha_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
    "ensure_weight_tying",
})
# Labels, and options that matter only in training or with a refused option. `bias` is here since it
# has no effect on projections without one; trained biases are refused as tensors.
_INERT = frozenset({
    "auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode",
    "lora_dropout", "bias", "fan_in_fan_out", "merge_weights", "megatron_core", "runtime_config",
    "qalora_group_size", "loftq_config", "eva_config", "corda_config",
    "astra_config", "lora_ga_config", "velora_config", "monteclora_config",
})
# fmt: on
# What trainers record of a run beside PEFT's options. PEFT ignores it.
_EXTRAS = re.compile(
    r"""
    (unsloth|axolotl|llama_?factory|swift|trl|torchtune|autotrain|wandb|mlflow)_\w+
    | (train|training|trainer|trained|created|dataset|base_model|optimizer|warmup|loraplus)(_\w+)?
    | \w+_(lr|lr_ratio) | (\w*_)?(version|notes?|comments?|remarks?|metadata)
    | _?(name_or_path|commit_hash|description|author|license|tags)
    | (adapter_|model_|run_)?name | model_(type|id|name_or_path) | date | timestamp | seed
    | learning_rate | (num_)?(train_)?epochs? | (global_|max_)?steps? | batch_size | weight_decay
    | max_seq_length | (use_)?gradient_checkpointing | gradient_accumulation_steps
    | (lora_|torch_)?dtype
    """,
    re.VERBOSE,
)
_INITS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")
_DEFAULT_TARGETS = ("q_proj", "v_proj")  # PEFT's choice for every family that we serve


def adapter_targets(
    config: Settings,
    shape: ModelShape,
    prefix: str = TEXT_PREFIXES[0],
    saved: Collection[str] = (),
    skipped: Collection[str] = (),
) -> dict[Place, Target]:
    """The modules that PEFT would adapt in a model of this shape, with their ranks and scales.

    The config is matched against paths under `prefix`, as in training. If that does not select the
    `saved` modules and another prefix does, the tensors were renamed since, and that one is used.
    `skipped` has the file's keys that cannot change an answer to text.
    """
    _refuse_other_methods(config)
    _refuse_unimplemented_options(config, shape, skipped)
    selection = _Selection(config)
    routed = mixture_targets(selection, shape, saved)
    modules = {place: m for place, m in saved_modules(shape).items() if not in_mixture(m.path)}
    saved = [module for module in saved if not in_mixture(module)]
    tied = shape.tied_head and selection.ties_embeddings()
    targets: dict[Place, Target] = {}
    for tried in dict.fromkeys((prefix, *TEXT_PREFIXES)):
        paths = {place: with_prefix(module.path, tried) for place, module in modules.items()}
        found = {
            place: selection.target(path)._replace(tied=tied and place == HEAD)
            for place, path in paths.items()
            if selection.includes(path, place) or (tied and place in (EMBEDDING, HEAD))
        }
        if found and (not saved or {modules[place].path for place in found} == set(saved)):
            return found | routed
        targets = targets or found
    if not (targets or routed):
        raise config.error(
            f"target_modules matches no projection in this model's {shape.layers} layers; "
            "check that the adapter was trained for it"
        )
    return targets | routed


def _refuse_other_methods(config: Settings) -> None:
    if "lora_parameters" in config.values:
        raise config.error("this is an MLX adapter; convert it to PEFT's format")
    if config.get("peft_type") != "LORA":
        way_out = (
            MERGE_INSTEAD if config.get("peft_type") else "save it with PEFT's save_pretrained"
        )
        lacks_alpha = "lora_alpha" not in config.values and not config.get("peft_type")
        also = ", and lora_alpha is missing" if lacks_alpha else ""
        raise config.expected("peft_type", f'"LORA"{also}; {way_out}')
    if config.get("task_type", "CAUSAL_LM") != "CAUSAL_LM":
        raise config.expected("task_type", '"CAUSAL_LM"; use an adapter trained to generate text')
    init = config.get("init_lora_weights", True)
    if init not in (True, False) and str(init).lower() not in _INITS_THAT_KEEP_THE_BASE:
        raise config.error(
            f"init_lora_weights is {json.dumps(init)}, which may change the base weights too; save "
            "the adapter as plain LoRA (PEFT's path_initial_model_for_weight_conversion), or "
            f"{MERGE_INSTEAD}"
        )


def _refuse_unimplemented_options(
    config: Settings, shape: ModelShape, skipped: Collection[str]
) -> None:
    # PEFT would assume 8 for either, which is rarely what was trained.
    config.count("r")
    config.number("lora_alpha")
    for key, value in config.values.items():
        # PEFT turns an empty `*_config` object into that variant with its default settings.
        is_on = bool(value) or (
            value == {} and key.endswith("_config") and key != "megatron_config"
        )
        if key == "modules_to_save" and isinstance(value, list):
            is_on = not all(_is_tower_module(name, skipped) for name in value)
        is_on &= not (key == "target_parameters" and shape.mixtures)
        if is_on and key not in _APPLIED and key not in _INERT and not _EXTRAS.fullmatch(key):
            raise config.error(
                f"{key} is set, and only plain LoRA is applied; {MERGE_INSTEAD}. If it is only a "
                "note on the training, remove it"
            )


def _is_tower_module(name: str, skipped: Collection[str]) -> bool:
    """A module deep in a tower, such as Qwen's merger, is told only by its saved tensors' keys."""
    return in_tower(f"{name}.") or any(f".{name}." in key for key in skipped)


class _Selection:
    """Matches a config's names and patterns against module paths, as PEFT does."""

    def __init__(self, config: Settings) -> None:
        self._config, self._patterns = config, Patterns(config)
        self._names = {
            key: frozenset(map(unwrapped, config.items_of(key, str)))
            for key in ("target_modules", "exclude_modules", "target_parameters")
        }
        self._layers = frozenset(config.items_of("layers_to_transform", int))

    def ties_embeddings(self) -> bool:
        """Whether PEFT shares one LoRA between a tied embedding and head, going by bare names."""
        if not self._config.flag("ensure_weight_tying"):
            return False
        names = EMBEDDING[1], HEAD[1]
        if isinstance(pattern := self._config.get("target_modules"), str):
            return any(self._patterns.fullmatch("target_modules", pattern, name) for name in names)
        return any(path.rpartition(".")[2] in names for path in self._names["target_modules"])

    def includes(self, module: str, place: Place) -> bool:
        layer = place[0]
        if self._selects("exclude_modules", module):
            return False
        targets = self._config.get("target_modules")
        if isinstance(targets, str):
            if self._config.get("layers_to_transform") is not None:
                raise self._config.error(
                    "layers_to_transform needs target_modules to be a list of names"
                )
            if targets.lower() == "all-linear":
                return place not in (EMBEDDING, HEAD)
            return self._selects("target_modules", module)
        if module in self._names["target_modules"]:  # a full path ignores the layer filter
            return True
        if targets is None and not self._names["target_parameters"]:
            return module.endswith(_DEFAULT_TARGETS) and self._is_chosen_layer(module, layer)
        return self._selects("target_modules", module) and self._is_chosen_layer(module, layer)

    def includes_parameter(self, parameter: str) -> bool:
        return self._is_listed("target_parameters", parameter)

    def target(self, module: str) -> Target:
        config = self._config
        ranks, alphas = config.section("rank_pattern"), config.section("alpha_pattern")
        rank_key = self._patterns.first_ending("rank_pattern", module)
        alpha_key = self._patterns.first_ending("alpha_pattern", module)
        rank = ranks.count(rank_key) if rank_key else config.count("r")
        alpha = alphas.number(alpha_key) if alpha_key else config.number("lora_alpha")
        return Target(rank, alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank))

    def _selects(self, key: str, module: str) -> bool:
        """A string is a regular expression for the whole path; a list holds path suffixes."""
        if isinstance(pattern := self._config.get(key), str):
            return self._patterns.fullmatch(key, pattern, module)
        return self._is_listed(key, module)

    def _is_listed(self, key: str, path: str) -> bool:
        parts = path.split(".")
        return any(".".join(parts[start:]) in self._names[key] for start in range(len(parts)))

    def _is_chosen_layer(self, module: str, layer: int | None) -> bool:
        if not self._layers:
            return True
        key = "layers_pattern"
        containers = self._config.items_of(key, str) if self._config.get(key) else ("layers",)
        return layer in self._layers and any(
            self._patterns.fullmatch(key, rf"(?:.*\.)?(?:{name})\.{layer}\..*", module)
            for name in containers
        )
