"""A loaded model: its weights on the device, with the recipe's adapters installed."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray

from halolib.architectures.formats import KVSpec
from halolib.models.loaders.adapters import Base
from halolib.models.weights import Weights
from halolib.ops.backends import Ops

# The oldest release whose cached tuning plans and profiles are still used.
_KERNELS_RELEASE = "0.1.0"


@attrs.frozen(eq=False)
class Model:
    ops: Ops
    weights: Weights
    spans: NDArray[np.int32]  # [slots, 2] each slot's range of LoRA ranks; updated in place
    fingerprints: tuple[bytes, ...]  # adapter hashes of the recipe's services (the first slots)
    spare: range  # the LoRA ranks reserved for adapters loaded at run time
    base: Base
    digest: str  # a hash of the whole base model, compared across tensor-parallel ranks
    kv_dtype: str | None = None  # None is the weights' dtype
    content_hashes: tuple[str, ...] = ()  # of the adapters' files, as `fingerprints` lists them

    @property
    def dtype(self) -> str:
        return str(self.weights.embedding.dtype).removeprefix("torch.")

    @property
    def kv_spec(self) -> KVSpec:
        return KVSpec.of(self.weights.shape, self.kv_dtype or self.dtype)

    @property
    def identity(self) -> dict[str, Any]:
        """The cache key, as JSON: everything but the tuning plan that affects step time."""
        weights, like = self.weights, self.weights.embedding
        facts = {
            "card": "CPU",
            "gpus": int(like.is_cuda),
            "halolib": _KERNELS_RELEASE,
            "torch": str(torch.__version__),
            "dtype": self.dtype,
            "shape": weights.shape.as_json(),
            "ranks": self.spans[: len(self.fingerprints)].tolist(),
            "spare_ranks": len(self.spare),
            "adapted": _count_adapted(weights),
            "adapted_ends": [weights.embedding_lora is not None, weights.head_lora is not None],
        }
        if weights.format is not None:
            facts["quantization"] = attrs.asdict(weights.format)
        if self.kv_dtype is not None:
            facts["kv_dtype"] = self.kv_dtype
        if not like.is_cuda:
            return facts
        card = torch.cuda.get_device_properties(like.device)
        return facts | {
            "card": card.name,
            "sms": card.multi_processor_count,
            "driver": _driver_version(),
            "triton": version("triton"),
        }


def _count_adapted(weights: Weights) -> dict[str, int]:
    """For each group of projections, the layers in which it has LoRA ranks."""
    counts: dict[str, int] = {}
    for layer in weights.layers:
        for group, adapted in layer.adapted.items():
            counts[group] = counts.get(group, 0) + adapted
    return counts


def _driver_version() -> str:
    try:
        return Path("/proc/driver/nvidia/version").read_text("ascii").partition("\n")[0]
    except (OSError, ValueError):  # as under WSL; use the driver's CUDA version instead
        from cuda.bindings import driver

        return str(driver.cuDriverGetVersion()[1])
