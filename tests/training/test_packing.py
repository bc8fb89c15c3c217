import sys
from dataclasses import replace
from inspect import signature
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import varlen
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import encode
from tests.training.reference import load_plain
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.store import Store
from vlm_merger.engine import loss
from vlm_merger.families import family_of
from vlm_merger.training import attention
from vlm_merger.training.config import load_config
from vlm_merger.training.memory import Memory
from vlm_merger.training.packed_model import PackedModel
from vlm_merger.training.packs import pack
from vlm_merger.training.parts import choose_trainable


def packed_model(model, stage="stage2", backend="sdpa", dtype=torch.float32):
    source = ModelSource(str(model))
    choose_trainable(vlm := source.load(dtype), load_config(stage))
    return PackedModel(vlm, source.pixels, backend)


@pytest.fixture(scope="module")
def samples(encoder, mixed):
    return [encode(encoder, row) for row in Store(mixed)]


def dense_attention(q, k, v, starts, causal, scale):
    segment = torch.bucketize(torch.arange(len(q)), starts, right=True)
    mask = segment[:, None] == segment
    heads_first = (x.transpose(0, 1) for x in (q, k, v))
    return F.scaled_dot_product_attention(
        *heads_first, mask.tril() if causal else mask, scale=scale, enable_gqa=True
    ).transpose(0, 1)


@pytest.fixture
def gpu_kernels_as_documented(monkeypatch):
    """Stand-ins that check our side of the call: its signature, the boundaries and causality."""
    real = signature(varlen.varlen_attn)

    def varlen_attn(*arguments, **options):
        given = real.bind(*arguments, **options).arguments
        starts = given["cu_seq_q"]
        assert starts.dtype == torch.int32 and given["max_q"] == given["max_k"] == starts.diff().max()
        assert given["window_size"] in [(-1, 0), (given["max_q"],) * 2]
        return dense_attention(*arguments[:3], starts, given["window_size"] == (-1, 0), given["scale"])

    def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_q, max_k, softmax_scale, causal):
        return dense_attention(q, k, v, cu_seqlens_q, causal, softmax_scale)

    monkeypatch.setattr(varlen, "varlen_attn", varlen_attn)
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func))


@pytest.fixture(scope="module")
def alone(model, samples):
    """The logits of transformers' own forward pass, one sample at a time."""
    vlm, preprocessing = load_plain(model)
    return torch.cat([vlm(**preprocessing.model_inputs([sample])).logits[0].detach() for sample in samples])


@pytest.mark.parametrize(
    ("backend", "recomputed"), [("sdpa", 0), ("sdpa", 4), ("eager", 0), ("varlen", 4), ("flash", 0)]
)
def test_a_packed_sample_is_as_if_alone(model, encoder, samples, alone, backend, recomputed, gpu_kernels_as_documented):
    packed = packed_model(model, backend=backend)
    packed.recomputed_layers, whole = recomputed, pack(samples, encoder)
    logits = packed.vlm.lm_head(packed.hidden_states(whole))
    torch.testing.assert_close(logits, alone)

    other = replace(samples[2], input_ids=samples[2].input_ids.flip(0), patches=[255 - p for p in samples[2].patches])
    changed = packed.vlm.lm_head(packed.hidden_states(pack([*samples[:2], other, *samples[3:]], encoder)))
    same = [torch.equal(a, b) for a, b in zip(logits.split(whole.lengths), changed.split(whole.lengths), strict=True)]
    assert same == [number != 2 for number in range(len(samples))]


def test_a_kernel_that_leaks_is_refused(monkeypatch):
    attention.require_agreement("sdpa", torch.device("cpu"), torch.bfloat16)
    leaky = lambda q, k, v, segments, causal, scale: dense_attention(q, k, v, segments.starts[[0, -1]], causal, scale)  # noqa: E731
    monkeypatch.setitem(attention.BACKENDS, "varlen", leaky)
    with pytest.raises(ValueError, match="disagrees"):
        attention.require_agreement("varlen", torch.device("cpu"), torch.bfloat16)


@pytest.mark.gpu
def test_a_gpu_gets_a_variable_length_kernel():
    assert attention.choose_backend("auto", torch.device("cuda"), torch.bfloat16) in ("varlen", "flash")


def test_no_tensor_is_square_in_the_pack_or_has_logits_for_all_of_it(model, encoder, samples):
    shapes, packed, whole = set(), packed_model(model), pack(samples, encoder)

    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            shapes.add(getattr(result := function(*args, **kwargs or {}), "shape", ()))
            return result

    calls = []
    packed.vlm.model.visual.patch_embed.register_forward_hook(lambda *_: calls.append(1))
    with Shapes():
        packed(whole).backward()
    length, vocabulary = len(whole.input_ids), packed.vlm.config.text_config.vocab_size
    assert calls == [1] and whole.patches.dtype == torch.uint8 and (len(whole.targets), vocabulary) in shapes
    assert not [s for s in shapes if length in s and (s.count(length) > 1 or vocabulary in s)]


def kept_bytes(module, work):
    """What autograd keeps while `module` runs, without the weights."""
    kept, inside = {}, []
    module.register_forward_pre_hook(lambda *_: inside.append(1))
    module.register_forward_hook(lambda *_: inside.clear())
    weights = {parameter.untyped_storage().data_ptr() for parameter in module.parameters()}

    def note(tensor):
        if inside and tensor.untyped_storage().data_ptr() not in weights:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        work()
    return sum(kept.values())


@pytest.mark.parametrize("stage", ["stage1", "stage2"])
def test_what_is_kept_for_backward(model, encoder, samples, stage):
    packed, whole = packed_model(model, stage, dtype=torch.bfloat16), pack(samples, encoder)
    tower, layer = packed.vlm.model.visual, packed.vlm.model.language_model.layers[1]
    assert [kept_bytes(part, lambda: packed(whole)) for part in (tower.patch_embed, *tower.blocks)] == [0] * 5
    estimate = Memory(
        family_of(packed.vlm.config.model_type).shapes(packed.vlm.config), load_config(stage), 0, 0, 1
    ).layer_activations
    assert kept_bytes(layer, lambda: packed(whole)) / len(whole.input_ids) == pytest.approx(estimate, rel=0.15)
    packed.recomputed_layers = 2
    assert kept_bytes(layer, lambda: packed(whole)) == len(whole.input_ids) * 64 * 2


def test_the_flop_estimate_is_what_pytorch_counts(model, encoder, samples):
    packed, sample = packed_model(model, backend="eager"), samples[2]
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        packed.vlm.lm_head(packed.hidden_states(whole := pack([sample], encoder))[whole.predicting])
    flops = (
        family_of(packed.vlm.config.model_type)
        .shapes(packed.vlm.config)
        .flops(sample.grids, len(sample.input_ids), int(sample.supervised.sum()))
    )
    assert counter.get_total_flops() == pytest.approx(
        flops.forward + flops.attention, rel=0.02
    )  # eager fills the square


@pytest.mark.parametrize("recomputed", [0, 4])
@pytest.mark.parametrize("stage", ["stage1", "stage2"])
def test_the_work_that_is_left_out_changes_no_gradient(model, encoder, samples, stage, recomputed, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK", 16)
    packed, whole = packed_model(model, stage), pack(sorted(samples, key=lambda sample: not sample.grids), encoder)
    packed.recomputed_layers = recomputed

    def plain(whole):
        logits = packed.vlm.lm_head(packed.hidden_states(whole)[whole.predicting])
        return F.cross_entropy(logits, whole.targets, reduction="sum")

    def outcome(forward):
        packed.zero_grad()
        with FlopCounterMode(display=False) as counter:
            (total := forward(whole)).backward()
        return [total, *(p.grad for p in packed.parameters() if p.requires_grad)], counter.get_total_flops()

    (found, fewer), (expected, flops) = outcome(packed), outcome(plain)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert fewer < (0.9 if stage == "stage1" else 0.95) * flops


@pytest.mark.parametrize("frozen", [False, True])
def test_the_chunked_loss_is_cross_entropy(monkeypatch, frozen):
    monkeypatch.setattr(loss, "CHUNK", 4)
    head, hidden, targets = (
        torch.nn.Linear(8, 50, bias=False).requires_grad_(not frozen),
        torch.randn(10, 8),
        torch.randint(50, (10,)),
    )
    inputs = [hidden.requires_grad_()] if frozen else [hidden.requires_grad_(), head.weight]
    found, expected = 3 * loss.HeadLoss(head)(hidden, targets, 0.1), 3 * F.cross_entropy(head(hidden), targets)
    torch.testing.assert_close(
        [found, *torch.autograd.grad(found, inputs)], [expected, *torch.autograd.grad(expected, inputs)]
    )
