import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from tests.model.primal import errors_against_primal, mixed_grids, perturbed, primal_solve
from vlm_merger import build_compressor, ridge_compress
from vlm_merger.model import ttr_fused


def patches(grids, dim, dtype=torch.float32):
    return torch.randn(sum(t * h * w for t, h, w in grids), dim).to(dtype)


def test_three_copies_count_three_to_two():
    x = torch.eye(2)[[0, 0, 0, 1]].unsqueeze(0)
    torch.testing.assert_close(ridge_compress(x, torch.ones(1, 4), torch.ones(2)), torch.tensor([[0.75, 0.5]]))


@pytest.mark.parametrize("tokens", [1, 4, 9, 64])
def test_ridge_compress_is_the_primal_solution(tokens):
    inputs = [
        t.double().requires_grad_() for t in (torch.randn(3, tokens, 20), torch.randn(3, tokens), torch.rand(20) + 0.1)
    ]
    found, expected = ridge_compress(*inputs), primal_solve(*inputs)
    torch.testing.assert_close(found, expected)
    upstream = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(h, inputs, upstream) for h in (found, expected)))


@pytest.mark.parametrize("kernel", ["fused", "reference"])
@pytest.mark.parametrize("kind", ["ttr", "ttr_conv"])
@pytest.mark.parametrize("size", range(2, 9))
def test_values_gradients_and_borders_match_the_primal(kernel, kind, size, monkeypatch):
    monkeypatch.setattr(ttr_fused, "CPU_PIECE", 5 * size**2 * 24)  # several pieces, and a short last one
    compressor, grids = perturbed(kind, 24, size).double(), mixed_grids(size)
    compressor.kernel = kernel
    assert max(errors_against_primal(compressor, patches(grids, 24, torch.float64), grids)) < 1e-9


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 6e-3)])
def test_low_precision_stays_near_the_primal(dtype, tolerance):
    grids = mixed_grids(3)
    assert (
        max(errors_against_primal(perturbed("ttr_conv", 128, 3).to(dtype), patches(grids, 128, dtype), grids))
        < tolerance
    )


@pytest.mark.parametrize("kernel", ["fused", "reference"])
@pytest.mark.parametrize("case", ["zero", "repeated", "huge", "mixed"])
def test_awkward_tokens_in_bfloat16(case, kernel):
    x = torch.randn(18, 64)
    if case in ("zero", "mixed"):
        x[:10] = 0
    if case in ("repeated", "mixed"):
        x[10:] = x[10]
    if case in ("huge", "mixed"):
        x[::2] *= 1e12
    compressor = build_compressor("ttr_conv", 64, 3).bfloat16()
    compressor.kernel = kernel
    assert all(error < 2e-2 for error in errors_against_primal(compressor, x.bfloat16(), [(1, 3, 6)]))


def test_autocast_and_loose_matmul_precision_do_not_reach_the_solve():
    compressor, grids = perturbed("ttr_conv", 256, 3), torch.tensor([[1, 12, 12]])
    x = torch.randn(144, 256)
    expected = compressor(x, grids)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(compressor(x, grids), expected)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_parameters_and_their_initial_values():
    plain, conv = build_compressor("ttr", 1024, 3), build_compressor("ttr_conv", 1024, 3)
    assert [sum(p.numel() for p in module.parameters()) for module in (plain, conv)] == [2 * 1024, 11 * 1024]
    assert list(conv.state_dict()) == ["value_weight", "ridge_rho", "value_conv_weight"]
    assert plain.value_weight.std().item() == pytest.approx(0.02, rel=0.1)
    torch.testing.assert_close(0.01 + F.softplus(plain.ridge_rho), torch.full((1024,), 0.1))
    conv.load_state_dict(plain.state_dict(), strict=False)
    x, grid = torch.randn(36, 1024), torch.tensor([[1, 6, 6]])
    torch.testing.assert_close(conv(x, grid), plain(x, grid))  # the convolution starts as the identity


@pytest.mark.parametrize("size", [2, 3])
def test_backward_keeps_little_more_than_the_input(size):
    x, kept = torch.randn(36 * 36, 1024).bfloat16().requires_grad_(), {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.data_ptr(), t), lambda t: t):
        build_compressor("ttr_conv", 1024, size).bfloat16()(x, torch.tensor([[1, 36, 36]]))
    assert x.nbytes <= sum(tensor.nbytes for tensor in kept.values()) < 1.15 * x.nbytes


def test_nothing_is_read_back_from_the_device():
    """A fake tensor has no values, so reading one would raise."""
    with FakeTensorMode():
        x = torch.empty(54, 32, requires_grad=True)
        build_compressor("ttr_conv", 32, 3)(x, torch.empty(2, 3, dtype=torch.long)).sum().backward()
    assert x.grad.shape == x.shape


@pytest.mark.parametrize(
    "arguments, options, message",
    [(("ttx", 8, 3), {}, "Choose from mlp"), (("ttr", 8, 9), {}, "from 2 to 8"), (("ttr", 8, 3), {"flor": 1}, "flor")],
)
def test_bad_settings_are_named(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        build_compressor(*arguments, **options)
