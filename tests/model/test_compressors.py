"""The pooling compressors and TTR's ablations, each against its definition."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from einops import rearrange

from tests.model.primal import mixed_grids, perturbed, primal_ttr
from vlm_merger import build_compressor
from vlm_merger.model.compressors import COMPRESSORS
from vlm_merger.model.merger import Merger, MergerSpec
from vlm_merger.model.ridge import full_precision

DIM = 16


def frames_of(x, grids, size):
    """[t,d,h,w] for each item."""
    items = x.split([t * h * w for t, h, w in grids])
    return [
        rearrange(item, "(t h w i j) d -> t d (h i) (w j)", t=t, h=h // size, i=size, j=size)
        for item, (t, h, _) in zip(items, grids, strict=True)
    ]


def tokens_of(frames, size=1):
    return torch.cat([rearrange(item, "t d (h i) (w j) -> (t h w i j) d", i=size, j=size) for item in frames])


def plain_mean(module, x, grids):
    return tokens_of(F.avg_pool2d(item, module.size) for item in frames_of(x, grids, module.size))


def plain_ldp(module, x, grids):
    pooled = [F.avg_pool2d(item, module.size) for item in frames_of(x, grids, module.size)]
    return tokens_of(p + F.conv2d(p, module.conv_weight, module.conv_bias, padding=1, groups=DIM) for p in pooled)


def plain_attention(module, x, grids):
    blocks, layers = x.view(-1, module.size**2, DIM).transpose(0, 1), [module.query, module.key, module.value]
    weights = torch.cat([layer.weight for layer in layers])
    biases = torch.cat([module.query.bias, x.new_zeros(DIM), module.value.bias])
    settings = DIM, module.heads, weights, biases, None, None, False, 0, module.out.weight, module.out.bias
    return F.multi_head_attention_forward(blocks.mean(0, keepdim=True), blocks, blocks, *settings)[0][0]


def plain_ttr(module, x, grids, targets="linear", keys="unit", ridge="diagonal"):
    values, size = x, module.size
    if module.value_conv_weight is not None:
        frames = frames_of(x, grids, size)
        values = tokens_of((F.conv2d(item, module.value_conv_weight, padding=1, groups=DIM) for item in frames), size)
    if targets == "deep":
        values = F.gelu(module.value_hidden(values))
    v = x.new_ones(len(x)) if targets == "constant" else values @ module.value_weight
    K = (F.normalize(x, dim=-1) if keys == "unit" else x).view(-1, size**2, DIM)
    D = torch.eye(DIM).double() * (0.1 if ridge == "fixed" else 0.01 + F.softplus(module.ridge_rho))
    return torch.linalg.solve(K.mT @ K + D, K.mT @ v.view(-1, size**2, 1)).squeeze(-1)


def plain_multi(module, x, grids):
    rest = module.ridge_rho, module.value_conv_weight
    return torch.cat([primal_ttr(x, grids, module.size, a, *rest) for a in module.value_weight], dim=-1)


def assert_same_function(module, plain, **options):
    grids = mixed_grids(module.size)
    x = torch.randn(sum(t * h * w for t, h, w in grids), DIM).double().requires_grad_()
    found, expected = module.double()(x, torch.tensor(grids)), plain(module, x, grids, **options)
    torch.testing.assert_close(found, expected)
    upstream, inputs = torch.randn_like(found), [x, *module.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(h, inputs, upstream) for h in (found, expected)))


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize(
    "kind, options, plain",
    [("mean", {}, plain_mean), ("ldp", {}, plain_ldp), ("attention", {"heads": 4}, plain_attention)],
)
def test_pooling(kind, options, plain, size):
    assert_same_function(perturbed(kind, DIM, size, **options), plain)


@pytest.mark.parametrize("size, summaries", [(2, 4), (3, 1), (4, 4), (6, 3)])
def test_several_targets_are_as_many_regressions(size, summaries):
    assert_same_function(perturbed("ttr_multi", DIM, size, summaries=summaries), plain_multi)


def test_several_targets_start_apart_and_get_the_projector_of_mlp_2x2():
    mlp, multi = (Merger(MergerSpec(kind), 256, size, 64, False) for kind, size in [("mlp", 2), ("ttr_multi", 4)])
    assert multi.linear_fc1.weight.shape == mlp.linear_fc1.weight.shape == (1024, 1024)
    assert all(merger.linear_fc1.weight.std().item() == pytest.approx(1 / 32, rel=0.01) for merger in (mlp, multi))
    assert torch.linalg.matrix_rank(multi.compressor.value_weight) == 4


@pytest.mark.parametrize("scale", [0, 1, 1e6])
def test_several_targets_survive_zero_repeated_and_huge_tokens_in_bf16(scale):
    compressor = perturbed("ttr_multi", 256, 4).bfloat16()
    x, grid = (scale * torch.randn(2, 256)).repeat(8, 1).bfloat16(), torch.tensor([[1, 4, 4]])
    found, exact = compressor(x, grid), compressor.double()(x.double(), grid)
    assert found.dtype == torch.bfloat16 and (found - exact).norm() <= 0.02 * exact.norm()


@pytest.mark.parametrize("ridge", ["diagonal", "scalar", "fixed"])
@pytest.mark.parametrize("keys", ["unit", "raw"])
@pytest.mark.parametrize(
    "kind, targets",
    [("ttr", "constant"), ("ttr", "linear"), ("ttr", "deep"), ("ttr_conv", "linear"), ("ttr_conv", "deep")],
)
def test_ablations(kind, targets, keys, ridge):
    options = {"targets": targets, "keys": keys, "ridge": ridge}
    assert_same_function(perturbed(kind, DIM, 3, **options), plain_ttr, **options)


@pytest.mark.parametrize(
    "options, count", [({"targets": "constant"}, 64), ({"ridge": "scalar"}, 65), ({"ridge": "fixed"}, 64)]
)
def test_an_ablation_has_no_idle_parameters(options, count):
    assert sum(p.numel() for p in build_compressor("ttr", 64, 3, **options).parameters()) == count


@pytest.mark.parametrize("keys", ["unit", "raw"])
def test_the_papers_smallest_ridge_survives_repeated_tokens(keys):
    compressor = build_compressor("ttr", 1024, 3, keys=keys, ridge="fixed", ridge_init=1e-4)
    x, grid = torch.randn(1, 1024).bfloat16().repeat(9, 1), torch.tensor([[1, 3, 3]])
    found, exact = compressor(x, grid), compressor.double()(x.double(), grid)
    assert (found - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize(
    "kind, options, message",
    [
        ("ttr", {"ridge": "diag"}, "ridge must be one of diagonal"),
        ("ttr_conv", {"targets": "constant"}, "Use the merger ttr"),
        ("ttr", {"ridge": "fixed", "ridge_init": 0}, "ridge_init"),
        ("ttr_multi", {"summaries": 0}, "summaries must be"),
        ("attention", {"heads": 5}, "heads must divide"),
    ],
)
def test_bad_options_are_named(kind, options, message):
    with pytest.raises(ValueError, match=message):
        build_compressor(kind, DIM, 3, **options)


def test_an_elastic_compressor_that_reads_its_own_size_is_never_changed(monkeypatch):
    class ReadsItsSize(torch.nn.Module):
        elastic = True

        def __init__(self, dim, size):
            super().__init__()
            self.size, self.gain = size, torch.nn.Parameter(torch.ones(dim))

        def forward(self, x, grid_thw):
            assert merger.compressor.size == 3
            return self.gain * x.unflatten(0, (-1, self.size**2)).mean(1)

    monkeypatch.setitem(COMPRESSORS, "own", ReadsItsSize)
    merger = Merger(MergerSpec("own", sizes=[2, 3]), 8, 3, 5, deepstack=False)
    (tokens := merger(torch.randn(36, 8), torch.tensor([[1, 6, 6]]), size=2)).sum().backward()
    assert tokens.shape == (9, 5) and merger.compressor.gain.grad.any()


def test_solves_that_overlap_in_time_keep_full_precision_and_restore_the_setting(request):
    matmul = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "bf16"
    first, second = full_precision(torch.device("cpu")), full_precision(torch.device("cpu"))
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)  # as two threads may
    assert matmul.fp32_precision == "ieee"
    second.__exit__(None, None, None)
    assert matmul.fp32_precision == "bf16"
