import pytest
import torch

from tests.helpers import metrics
from vlm_merger import assemble, train
from vlm_merger.checkpoints.features import FeatureCache, cache_features
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.encoding import to_blocks
from vlm_merger.training.config import load_config

GRIDS = [(1, 6, 6), (2, 6, 12), (1, 12, 6)]  # whole blocks at 2×2 and at 3×3


class Seer:
    """A tower behind a cache, which counts the patches that reach its ViT."""

    def __init__(self, model, folder, max_gb=1.0, change=lambda tower: None):
        self.tower, self.computed = ModelSource(str(model)).load().model.visual.requires_grad_(False), 0
        change(self.tower)
        self.tower.patch_embed.register_forward_hook(self.count)
        if folder:
            cache_features(self.tower, FeatureCache(folder=str(folder), max_gb=max_gb))

    def count(self, module, inputs, output):
        self.computed += len(output)

    def visual_tokens(self, items):
        pixels = torch.cat([to_blocks(item, self.tower.spatial_merge_size) for item in items])
        output = self.tower(pixels, torch.tensor([item.shape[:3] for item in items]))
        return [output.pooler_output, *output.deepstack_features]


@pytest.fixture
def items():
    return [torch.randn(*grid, 3 * 2 * 16**2) for grid in GRIDS]


def test_one_pass_through_the_vit_serves_every_merger_and_size(stock, model, items, tmp_path):
    assemble(stock, mlp := tmp_path / "mlp", merger="mlp", size=2)
    first, second = Seer(model, tmp_path / "cache"), Seer(mlp, tmp_path / "cache")
    first.visual_tokens(items[1:2])
    torch.testing.assert_close(first.visual_tokens(items), Seer(model, None).visual_tokens(items))
    torch.testing.assert_close(second.visual_tokens(items[::-1]), Seer(mlp, None).visual_tokens(items[::-1]))
    assert (first.computed, second.computed) == (36 + 144 + 72, 0)


def test_other_weights_pixels_or_shapes_never_meet_a_stale_entry(model, items, tmp_path):
    Seer(model, tmp_path).visual_tokens(items)
    retrained = Seer(model, tmp_path, change=lambda tower: tower.blocks[-1].mlp.linear_fc2.bias[-1].add_(0.01))
    retrained.visual_tokens(items[:1])
    seer, items[0][0, 5, 5, -1] = Seer(model, tmp_path), 0
    seer.visual_tokens([items[0], items[2].view(1, 6, 12, -1)])
    assert (retrained.computed, seer.computed) == (36, 36 + 72)


def test_the_limit_holds_and_a_damaged_entry_is_computed_again(model, items, tmp_path):
    expected, limit = Seer(model, None).visual_tokens(items), 200_000  # the first two take 184 kB
    for _ in range(2):
        torch.testing.assert_close(Seer(model, tmp_path, limit / 1e9).visual_tokens(items), expected)
    entries = list(tmp_path.rglob("*.safetensors"))
    assert len(entries) == 2 and sum(entry.stat().st_size for entry in entries) <= limit
    entries[0].write_bytes(entries[0].read_bytes()[:-1])
    torch.testing.assert_close(Seer(model, tmp_path, limit / 1e9).visual_tokens(items), expected)


def test_training_gives_the_same_losses(trained, settings, tmp_path):
    cache = f"feature_cache.folder={tmp_path / 'cache'}", "feature_cache.max_gb=1"
    train("stage2", [*settings, *cache, f"out={tmp_path / 'run'}", "image.max_pixels=20000"])
    torch.testing.assert_close(
        *(torch.tensor(metrics(run, "loss", "grad_norm")) for run in (tmp_path / "run", trained))
    )
    assert list((tmp_path / "cache").rglob("*.safetensors"))
    with pytest.raises(ValueError, match="needs a frozen ViT"):
        load_config("stage2", [*settings, *cache, "train=mergers,vision"])
