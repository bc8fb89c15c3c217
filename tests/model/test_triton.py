"""Triton chooses between its interpreter and its compiler at import, so each gets a process."""

import sys
from importlib.util import find_spec

import pytest
import torch

from tests.helpers import ROOT, run
from tests.model.primal import errors_against_primal, mixed_grids, perturbed

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
CASES = [
    ("ttr_conv", 2, torch.float32),
    ("ttr_conv", 3, torch.float32),
    ("ttr_conv", 4, torch.float16),
    ("ttr", 3, torch.float32),
]


def check(kind, size, dtype, device, kernel="triton"):
    dim, grids = 160, mixed_grids(size)  # more than one tile of channels, and more than one group of blocks
    compressor = perturbed(kind, dim, size).to(device, dtype)
    compressor.kernel = kernel
    x = torch.randn(sum(t * h * w for t, h, w in grids), dim)
    x[4:12] = x[4]
    errors = errors_against_primal(compressor, x.to(device, dtype), grids)
    assert max(errors) < max(2e-4, torch.finfo(dtype).eps), (kind, size, errors)


def interpret():
    for case in CASES:
        check(*case, "cpu")
    compressor = perturbed("ttr", 32, 2)
    compressor.kernel = "triton"
    x = torch.randn(8, 32) * torch.tensor([0, 0, 0, 0, 0, 1, 1e12, 1]).unsqueeze(1)
    assert max(errors_against_primal(compressor, x, [(1, 2, 4)])) < 1e-4


def compile_for_hopper():
    import triton
    from triton.backends.compiler import GPUTarget

    from vlm_merger.model import ttr_triton as kernels

    types = dict.fromkeys(("x", "h", "grad_h", "grad_x"), "*bf16") | {"table": "*i64", "N": "i32"}
    for T, K in [(4, 1), (9, 9), (16, 9)]:
        for kernel in (kernels.taps_kernel, kernels.forward_kernel, kernels.beta_kernel, kernels.gradient_kernel):
            constants = {name: value for name, value in {"d": 1024, "T": T, "K": K}.items() if name in kernel.arg_names}
            signature = {
                name: "constexpr" if name in constants else types.get(name, "*fp32") for name in kernel.arg_names
            }
            built = triton.compile(triton.compiler.ASTSource(kernel, signature, constants), GPUTarget("cuda", 90, 32))
            assert built.asm["cubin"] and "tf32" not in built.asm["ptx"]
            assert built.metadata.shared <= 227 * 1024


def in_a_process(function, **variables):
    run(sys.executable, "-c", f"from tests.model.test_triton import *; {function}()", cwd=ROOT, **variables)


def test_kernels_match_the_primal_in_the_interpreter():
    in_a_process("interpret", TRITON_INTERPRET=1)


def test_kernels_compile_for_sm_90(tmp_path):
    in_a_process("compile_for_hopper", TRITON_CACHE_DIR=tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["triton", "fused"])
@pytest.mark.parametrize("case", [*CASES, ("ttr_conv", 3, torch.bfloat16)])
def test_kernels_match_the_primal_on_a_gpu(case, kernel):
    check(*case, "cuda", kernel)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["triton", "fused"])
def test_the_host_never_waits(kernel):
    compressor = perturbed("ttr_conv", 256, 3).cuda()
    compressor.kernel = kernel
    x, grid = torch.randn(1296, 256, device="cuda", requires_grad=True), torch.tensor([[1, 36, 36]], device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        compressor(x, grid).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()
