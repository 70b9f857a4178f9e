"""What every test shares: seeded Hypothesis, the markers, and Triton's interpreter on a CPU."""

import gc
import os

# Before torch is loaded. Threads that spin make every step many times slower on a busy machine.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from hypothesis import HealthCheck, settings

from halolib.sources.hub import cached_file

# At the default of 700, collections walk over all of torch and transformers again and again.
gc.set_threshold(50_000)

HAS_CUDA = torch.cuda.is_available()

if not HAS_CUDA:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as each kernel is defined
    from tests.interpreter import skip_idle_work

    skip_idle_work()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """These slow files would come last, and leave one worker running long after the other."""
    first = "tests/testing/", "tests/test_wheel.py"
    items.sort(key=lambda item: not item.nodeid.startswith(first))


def pytest_collection_finish():
    gc.freeze()  # the modules and the tests themselves last to the end


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report their frozen objects as leaks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_CUDA:
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("hub") and os.environ.get("HF_HUB_OFFLINE") == "1":
        # A machine with a GPU often has no network, and is given a cache.
        cached = cached_file("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
        if not (item.get_closest_marker("gpu") and cached):
            pytest.skip("downloads a model, and HF_HUB_OFFLINE=1")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test reads or leaves a measurement in the user's own cache."""
    os.environ["HALO_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def private_server_settings(tmp_path_factory):
    """No test sees the user's own keys, origins or saved changes."""
    for name in ("HALO_API_KEY", "HALO_ADMIN_KEY", "HALO_METRICS_KEY", "HALO_ALLOWED_ORIGINS"):
        os.environ.pop(name, None)
    os.environ["HALO_STATE"] = str(tmp_path_factory.mktemp("state"))
