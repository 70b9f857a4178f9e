"""The interpreter runs neither inline PTX nor Gluon, so at least compile them for real cards."""

import json
import os
import subprocess
import sys


def compiled(*arguments, script="compile_for"):
    command = [sys.executable, "-m", f"tests.ops.{script}", *arguments]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output(command, env=environment))


def test_on_hopper_matmuls_stay_in_flight():
    """Where ptxas cannot prove that safe, it waits after each one, at half the speed."""
    kernels = compiled("90", "int4", "bfloat16")
    for name in ("prefill", "_matmul"):
        assert 0 < kernels[name]["waits"] < kernels[name]["matmuls"]
    assert kernels["prefill"]["shared_bytes"] <= 227 << 10
    assert kernels["plain"]["prefetches"]


def test_an_a100_needs_no_fp8_instruction():
    kernels = compiled("80", "fp8", "fp8")
    assert kernels.keys() == {"_matmul", "_rope_and_cache", "_decode", "_prefill", "plain"}
    assert all(kernels[name]["matmuls"] for name in ("_matmul", "_decode", "_prefill"))
    assert max(kernel["shared_bytes"] for kernel in kernels.values()) <= 163 << 10


def test_mxfp4_experts_are_widened_in_registers():
    kernels = compiled("90", script="compile_experts")
    assert kernels["_grouped_matmul"]["matmuls"]
    assert not any(kernel["spills"] for kernel in kernels.values())


def test_the_delta_rules_prefill_runs_on_the_tensor_cores_of_an_h100():
    kernels = compiled("90", "bfloat16", script="compile_delta")
    on_tensor_cores = {name for name, kernel in kernels.items() if kernel["matmuls"]}
    assert on_tensor_cores == {"_delta_solve", "_delta_scan", "_rope_and_cache", "_gate_heads"}
    assert max(kernel["shared_bytes"] for kernel in kernels.values()) <= 227 << 10


def test_four_programs_that_check_drafts_fit_an_sm_of_an_h100():
    kernels = compiled("90", "bfloat16", script="compile_drafts")
    assert kernels.keys() == {"_decode_drafts", "_shift"}
    assert kernels["_decode_drafts"]["matmuls"]
    assert 4 * kernels["_decode_drafts"]["shared_bytes"] <= 224 << 10
