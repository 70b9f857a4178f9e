"""Compiled functions across an upgrade, on a copy of the package, and across processes."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import cloudpickle
import pytest

import halolib
from halolib.batching.admission import within_kv
from halolib.batching.cost import predict_ms
from halolib.batching.guarded.step import plan_step

CALLER = """
from halolib.batching.cost import CostModel, dense_ms, packed
from halolib.batching.jit import {decorator}

@{decorator}
def call(cost):
    return dense_ms(cost, 1)
"""
CALL = """
from halolib.engine.caller import CostModel, call, packed
{meanwhile}
print(call(packed(CostModel(5, 1, 1, 0, 0))), len(call._dispatcher.stats.cache_hits))
"""
UPGRADE = """
from pathlib import Path
source = Path("halolib/batching/cost.py")
source.write_text(source.read_text().replace("return max(", "return 2 * max("))
"""


@pytest.fixture
def python(tmp_path):
    package, caches = Path(halolib.__file__).parent, shutil.ignore_patterns("__pycache__")
    shutil.copytree(package, tmp_path / "halolib", ignore=caches)
    env = os.environ | {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    return lambda code: subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=env, text=True
    ).split()


@pytest.mark.parametrize("decorator", ["compiled", "pinned"])
def test_a_cached_caller_sees_an_upgrade_of_another_file(python, tmp_path, decorator):
    """The upgrade lands between the first process's import and its first call."""
    (tmp_path / "halolib/engine/caller.py").write_text(CALLER.format(decorator=decorator))
    assert python(CALL.format(meanwhile=UPGRADE)) == ["5.0", "0"]
    assert python(CALL.format(meanwhile="")) == ["10.0", "0"]
    assert python(CALL.format(meanwhile="")) == ["10.0", "1"]


def test_the_simulated_pacer_sees_an_upgrade_of_the_release_rule(python, tmp_path):
    show = (
        "import numpy as np; from halolib.engine.core.virtual import shown_ms;"
        "print(*shown_ms(np.zeros(1), np.ones(1), 1.0, False))"
    )
    assert python(show) == ["1.0"]
    with (tmp_path / "halolib/slack/release.py").open("a") as source:
        source.write("def due_ms(releases_ms, period_ms): return 7.0")
    assert python(show) == ["7.0"]


@pytest.mark.parametrize("function", [predict_ms, within_kv, plan_step])
def test_a_compiled_function_reaches_another_process_by_name(function):
    assert pickle.loads(cloudpickle.dumps(function)) is function
