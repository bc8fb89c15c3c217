"""The block-sparse layer: its fast path against the dense reference, and the invariants of the method."""

import math
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from tests.language.reference import attend_densely, scores, token_weights
from tests.model.primal import primal_solve
from vlm_merger.model import lm_attention as fast
from vlm_merger.model import lm_attention as layers
from vlm_merger.model.lm_attention import AttentionMemory, SparseAttention
from vlm_merger.model.lm_summaries import KINDS, AttentionSpec, frequencies, rotate

S, W, K, WIDTH, LENGTH = 4, 6, 3, 16, 45
SMALL = AttentionSpec(
    width=WIDTH, heads=4, kv_heads=2, head_width=8, block=S, window=W, top_k=K, calibration_rank=3, train_length=200
)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    torch.manual_seed(0)
    for name, value in {"SPAN": 20, "STRIP": 7, "CPU_PIECE": 200}.items():
        monkeypatch.setattr(fast, name, value)


def layer_of(**changes):
    layer = SparseAttention(replace(SMALL, **changes)).double()
    for parameter in layer.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return layer


def tokens(length=LENGTH, batch=2):
    return torch.randn(batch, length, WIDTH).double()


def inside(layer, x):
    """The fast path's output before the last projection, the scores z and s, and the memory."""
    q, r = layer.take_in(x, memory := AttentionMemory())
    return fast.attend(q, r, memory, layer.spec), *scores(q, r, memory), memory


def masked_attention(z, mask, memory, sink=True):
    z = z.where(mask.unsqueeze(1), -torch.inf)
    Z = z.exp().sum(-1, keepdim=True)
    return z.softmax(-1) @ memory.values.all.unsqueeze(1) * (Z / (1 + Z) if sink else 1)


def causal(length):
    return torch.ones(length, length).tril().bool()


def blocks_read(z, s, spec):
    """[Z,L,h,C]."""
    weights = token_weights(z, s, spec)[0][..., : s.shape[-1] * S].unflatten(-1, (-1, S))
    far = torch.tensor([spec.far_blocks(t) for t in range(z.shape[1])]).view(-1, 1, 1)
    return (weights > 0).all(-1) & (torch.arange(s.shape[-1]) < far)


@pytest.mark.parametrize("changes", [{}, {"sink": False, "top_k": 99}, {"window": 1, "kv_heads": 4}, {"top_k": 1}])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_the_fast_path_gives_the_references_values_and_gradients(kind, changes, monkeypatch):
    layer, x, upstream = layer_of(kind=kind, **changes), tokens().requires_grad_(), tokens()
    found = layer(x)
    monkeypatch.setattr(layers, "attend", attend_densely)
    expected = layer(x)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y, [x, *layer.parameters()], upstream) for y in (found, expected)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize("kind", ["full", "attention", "ttr_conv"])
def test_the_devices_own_kernels_agree_with_float64(kind, dtype, error, device):
    """Every block is read, since rounding may change which of two is chosen."""
    layer, x = layer_of(kind=kind, top_k=99, head_width=64).to(dtype), tokens().to(dtype).requires_grad_()
    found, memory = deepcopy(layer).to(device), AttentionMemory()
    y = torch.cat([found(part, memory) for part in x.to(device).split([30, 14, 1], dim=1)], dim=1).cpu()
    exact = layer.double()(x.double())
    gradients = [torch.autograd.grad(output.square().sum(), x)[0] for output in (y, exact)]
    assert y.dtype == dtype and all((a - b).norm() < error * b.norm() for a, b in [(y, exact), gradients])


def test_a_token_by_hand():
    """The last token of one head, from the layer's weights, with loops."""
    layer, x, t = layer_of(kind="ttr", heads=1, kv_heads=1), tokens(batch=1)[0], LENGTH - 1
    omega = torch.tensor([1, 0.1, 0, 0], dtype=torch.float64)  # the last two turn less than twice in 200 tokens

    def turned(y, norm, position):
        y = y / (y.square().mean() + 1e-6).sqrt() * norm.weight
        y = torch.complex(y[:4], y[4:]) * torch.exp(1j * position * omega)
        return torch.cat([y.real, y.imag])

    q = turned(layer.q_proj(x[t]), layer.q_norm, t)
    r = turned(layer.q_proj(x[t]) + layer.calibration_up(layer.calibration_down(x[t])), layer.r_norm, t)
    e = torch.stack([(q @ turned(layer.k_proj(x[j]), layer.k_norm, j) / 8**0.5).exp() for j in range(LENGTH)])
    v, far, reads = layer.v_proj(x), (t - W + 1) // S, []
    for c in range(far):
        own, ttr = slice(c * S, c * S + S), layer.summary
        m = primal_solve(x[own], x[own] @ ttr.value_weight, 0.01 + F.softplus(ttr.ridge_rho))
        share = (r @ turned(layer.k_proj(m), layer.k_norm, c * S + S - 1) / 8**0.5).exp()
        reads.append((share, e[own] @ v[own] / e[own].sum()))
    reads = sorted(reads, key=lambda read: -read[0])[:K]
    total = e[far * S :] @ v[far * S :] + sum(share * found for share, found in reads)
    assert_close(layer(x[None])[0, t], layer.o_proj(total / (1 + e[far * S :].sum() + sum(s for s, _ in reads))))


def test_the_full_kind_is_causal_attention():
    layer, x = layer_of(kind="full"), tokens()
    q, _ = layer.take_in(x, memory := AttentionMemory())
    expected = masked_attention(scores(q, q, memory)[0], causal(LENGTH), memory, sink=False)
    assert_close(layers.attend_fully(q, memory), expected)


@pytest.mark.parametrize("sink", [True, False])
def test_early_tokens_attend_densely(sink):
    output, z, _, memory = inside(layer_of(sink=sink), tokens())
    dense, first_sparse = masked_attention(z, causal(LENGTH), memory, sink), W + S - 1
    assert_close(output[:, :first_sparse], dense[:, :first_sparse])
    assert not output[:, first_sparse].allclose(dense[:, first_sparse])


@pytest.mark.parametrize("changes", [{"top_k": 0}, {"kind": "window"}])
def test_without_retrieval_it_is_a_window_that_starts_at_a_block(changes):
    output, z, _, memory = inside(layer_of(**changes), tokens())
    t = torch.arange(LENGTH)
    assert_close(output, masked_attention(z, causal(LENGTH) & (t >= (t[:, None] - W + 1) // S * S), memory))


def test_the_window_and_the_far_blocks_partition_the_past():
    spec = replace(SMALL, top_k=99)
    z, s = torch.zeros(1, LENGTH, 1, LENGTH), torch.full((1, LENGTH, 1, LENGTH // S), math.log(S))
    assert_close(token_weights(z, s, spec)[0][0, :, 0], causal(LENGTH) / (2 + torch.arange(LENGTH)[:, None]))
    assert {t + 1 - 64 * AttentionSpec().far_blocks(t) for t in range(511, 2000)} == set(range(512, 576))


def test_reading_every_block_is_dense_only_with_the_blocks_true_scores():
    output, z, s, memory = inside(layer := layer_of(top_k=99), tokens())
    dense = masked_attention(z, causal(LENGTH), memory)
    assert not output.allclose(dense, atol=0.01)
    true = z[..., : s.shape[-1] * S].unflatten(-1, (-1, S)).logsumexp(-1)
    assert_close(token_weights(z, true, layer.spec)[0] @ memory.values.all.unsqueeze(1), dense)


def test_the_weights_and_the_sink_total_one():
    weights, sink = token_weights(*inside(layer_of(), tokens())[1:3], SMALL)
    assert (weights.sum(-1) < 1).all()
    assert_close(weights.sum(-1) + sink, torch.ones_like(sink))


@pytest.mark.parametrize("kind", KINDS)
def test_the_future_changes_nothing_and_any_split_gives_one_pass(kind):
    layer, x = layer_of(kind=kind), tokens()
    whole = layer(x)
    for cut in (3, 21, 24, 44):
        assert_close(layer(torch.cat([x[:, :cut], tokens(LENGTH - cut)], dim=1))[:, :cut], whole[:, :cut])
    for grad, split in [(False, 1), (False, [23, 1, 1, 2, 18]), (False, S), (True, [2, 9, 34])]:
        with torch.set_grad_enabled(grad):
            memory = AttentionMemory()
            parts = torch.cat([layer(part, memory) for part in x.split(split, dim=1)], dim=1)
        assert_close(parts, whole)
    assert_close(*(torch.autograd.grad(y.sum(), layer.k_proj.weight) for y in (parts, whole)))


def test_a_groups_heads_share_their_blocks_and_a_lone_head_takes_its_best():
    _, z, s, _ = inside(layer_of(), tokens())
    read = blocks_read(z, s, SMALL)
    assert read[:, :, 0].equal(read[:, :, 1]) and not read[0].equal(read[1])
    assert read[0, :, 0].sum(-1).tolist() == [min(K, SMALL.far_blocks(t)) for t in range(LENGTH)]
    _, z, s, _ = inside(layer := layer_of(kv_heads=4), tokens())
    best = s[:, -1, 0, : SMALL.far_blocks(LENGTH - 1)].topk(K).indices
    assert blocks_read(z, s, layer.spec)[:, -1, 0].gather(1, best).all()


def test_ties_go_to_the_earlier_blocks():
    assert sorted(fast.choose(torch.zeros(1, 1, 2, 500), torch.zeros(1, 1, 2, 1), 3).flatten().tolist()) == [0, 1, 2]
    read = blocks_read(torch.zeros(1, LENGTH, 1, LENGTH), torch.zeros(1, LENGTH, 1, LENGTH // S), SMALL)
    assert read[0, -1, 0].nonzero().flatten().tolist() == [0, 1, 2]


def test_the_summary_is_the_primal_regression():
    ttr, blocks = layer_of(block=7).summary, tokens(21).view(2, 3, 7, WIDTH)
    X, ridge = blocks.flatten(0, 1), 0.01 + F.softplus(ttr.ridge_rho)
    v = F.conv1d(X.mT, ttr.value_conv_weight, padding=2, groups=WIDTH).mT @ ttr.value_weight
    assert_close(ttr.summarise(blocks).flatten(0, 1), primal_solve(X, v, ridge))
    assert not ttr.summarise(blocks.flip(2)).allclose(ttr.summarise(blocks))

    plain, conv = (SparseAttention(replace(SMALL, kind=kind)).double().summary for kind in ("ttr", "ttr_conv"))
    conv.value_weight = plain.value_weight
    assert_close(conv.summarise(blocks), plain.summarise(blocks))
    assert_close(plain.summarise(blocks[:, :, torch.randperm(7)]), plain.summarise(blocks))
    assert [sum(p.numel() for p in one.parameters()) for one in (plain, conv)] == [2 * WIDTH, 7 * WIDTH]


@pytest.mark.parametrize("factor", [7, -1])
def test_only_the_direction_of_a_matters(factor):
    layer, x = layer_of(), tokens()
    before = inside(layer, x)[-1].block_keys.all
    layer.summary.value_weight.data *= factor
    assert_close(inside(layer, x)[-1].block_keys.all, math.copysign(1, factor) * before, atol=1e-3, rtol=0)


def test_only_blocks_that_are_read_give_retrieval_a_gradient():
    layer = layer_of()
    retrieval = [*layer.summary.parameters(), layer.calibration_down.weight, layer.calibration_up.weight]
    for length, moved in [(W + S - 1, False), (W + S, True)]:
        gradients = torch.autograd.grad(layer(tokens(length)).sum(), retrieval, materialize_grads=True)
        assert [bool(gradient.any()) for gradient in gradients] == [moved] * 5
    output, z, s, memory = inside(layer, tokens())
    (gradient,) = torch.autograd.grad(output[:, -1].sum(), memory.block_keys.room)
    assert gradient.any(-1).equal(blocks_read(z, s, SMALL)[:, -1, 0])


@pytest.mark.parametrize("rotated", [True, False])
def test_positions_are_relative_only_where_summaries_rotate(rotated):
    layer, x = layer_of(rotate_summaries=rotated), tokens()
    assert layer(x, shift=1000).allclose(layer(x)) == rotated


def test_uniform_attention_pooling_is_the_mean_of_the_others_with_a_bias_of_log_63():
    blocks, pool = tokens(64).unsqueeze(1), layer_of(kind="attention").summary
    summary, bias = pool(blocks, torch.zeros(4, 1, 2, 8).double(), torch.randn(4, 1, 64, 8).double())
    assert_close(summary, blocks[:, :, :63].mean(2))
    assert_close(bias, torch.full_like(bias, math.log(63)))


@pytest.mark.parametrize("width, turning", [(64, 23), (128, 46)])
def test_slow_frequencies_do_not_turn(width, turning):
    x = torch.ones(1, 1, width)
    omega = frequencies(AttentionSpec(head_width=width), x.bfloat16())
    assert omega.dtype == torch.float32 and (rotate(x, torch.tensor([1000]), omega) != x).sum() == 2 * turning


def test_no_tensor_grows_with_the_square_of_the_length(monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    for name, value in {"SPAN": 128, "STRIP": 32, "CPU_PIECE": 2**16}.items():
        monkeypatch.setattr(fast, name, value)
    layer, sizes, work = layer_of(block=32, window=64), [], []
    for length in (512, 1024):
        with Largest() as largest:
            layer(tokens(length, batch=1)).sum().backward()
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            layer(tokens(length, batch=1))
        sizes.append(largest.size)
        work.append(counter.get_total_flops())
    assert sizes[1] <= 2 * sizes[0] and work[1] < 2.4 * work[0]


def test_full_attention_builds_no_mask_for_a_prompt(monkeypatch):
    masks, build = [], layers.causal_lower_right
    monkeypatch.setattr(layers, "causal_lower_right", lambda *size: masks.append(size) or build(*size))
    layer, x, memory = layer_of(kind="full"), tokens(), AttentionMemory()
    assert_close(torch.cat([layer(x[:, :40], memory), layer(x[:, 40:], memory)], dim=1), layer(x))
    assert masks == [(LENGTH - 40, LENGTH)]


def test_blocks_are_read_in_bf16_as_in_float64():
    inputs = [torch.randn(size).bfloat16() for size in [(2, 30, 2, 8), (2, 5, S, 8), (2, 5, S, 8)]]
    chosen, shares, results = torch.randint(5, (2, 30, K)), torch.rand(2, 30, K, 2) / K, []
    for dtype in (torch.bfloat16, torch.float64):
        given = [x.to(dtype).detach().requires_grad_() for x in inputs]
        output = fast.read_blocks(*given, chosen, shares.to(torch.promote_types(dtype, torch.float32)))
        results.append([output, *torch.autograd.grad(output.square().sum(), given)])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    "changes, message",
    [({"kind": "max"}, "Choose from"), ({"kv_heads": 3}, "must divide"), ({"ridge_init": 0.001}, "ridge_floor")],
)
def test_bad_settings_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        layer_of(**changes)
