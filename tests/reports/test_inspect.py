import json

import pytest
import torch
from PIL import Image, ImageDraw

from tests.helpers import cli
from tests.model.primal import perturbed
from vlm_merger import build_compressor
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.encoding import to_raster
from vlm_merger.evaluation.inspection import Inspected, Inspector, measure, samples_of, weigh

ONE_BLOCK = torch.tensor([[1, 2, 2]])


@pytest.mark.parametrize("options", [{}, {"keys": "raw"}, {"targets": "deep"}])
def test_the_weights_give_the_compressors_output(options):
    ttr, x, grids = perturbed("ttr_conv", 32, 3, **options), torch.randn(54, 32), torch.tensor([[1, 6, 9]])
    alpha = weigh(ttr, x, grids).alpha
    torch.testing.assert_close((alpha.unsqueeze(1) @ x.view(6, 9, 32)).squeeze(1) / ttr.ridge(x), ttr(x, grids))


def test_the_figures_of_three_copies_and_one_other():
    """With D = I and targets of 1, each copy weighs 1/4 and the other 1/2. SingleDevice, all would weigh 1/2."""
    ttr = build_compressor("ttr", 2, 2, targets="constant", ridge="fixed", ridge_init=1)
    weights = weigh(ttr, torch.eye(2)[[0, 0, 0, 1]], ONE_BLOCK)
    found = measure([Inspected(None, (1, 2, 2), torch.tensor([[True, True, True, False]]), {"main": weights})])
    assert found["mergers"]["main"].pop("correlation") < -0.7  # rounding breaks the copies' tie
    expected = {"redundancy": 0.5, "kept": 1.25 / 2, "against_target": 0, "correlation_alone": 0}
    assert found["mergers"]["main"] == pytest.approx(expected | {"blank_weight": 0.5, "blank_weight_alone": 1})


def test_patches_with_nothing_in_common_are_not_damped_whatever_the_signs_of_their_targets():
    ttr = build_compressor("ttr", 4, 2)
    ttr.value_weight.data.copy_(torch.tensor([2.0, -1, 1, -1]))
    weights = weigh(ttr, torch.eye(4), ONE_BLOCK)
    found = measure([Inspected(None, (1, 2, 2), torch.zeros(1, 4, dtype=bool), {"main": weights})])["mergers"]["main"]
    assert (found["kept"], found["against_target"]) == pytest.approx((1, 0))


def test_patches_are_drawn_where_they_are(model, tmp_path):
    picture = Image.new("RGB", (192, 96), "white")
    ImageDraw.Draw(picture).rectangle((112, 16, 143, 31), fill="red")
    picture.save(tmp_path / "a.png")
    (seen,) = Inspector(ModelSource(str(model))).inspect(samples_of([str(tmp_path / "a.png")], [], None, 1))
    assert seen.picture.numpy().tobytes() == picture.tobytes()
    assert (~to_raster(seen.blank.view(-1, 1), seen.grid, 3)[0, ..., 0]).nonzero().tolist() == [[1, 7], [1, 8]]


def test_the_command(model, stock, media, mixed, tmp_path):
    table = cli("inspect", model, "--image", media / "c.png", "--out", tmp_path / "a.png")
    assert table.count("DeepStack") == 3 and Image.open(tmp_path / "a.png").width > 1000
    found = json.loads(cli("inspect", model, "--data", mixed, "--json"))
    assert found["pictures"] == 9 and len(found["mergers"]) == 4
    with pytest.raises(ValueError, match="Only ttr and ttr_conv"):
        cli("inspect", stock, "--image", media / "c.png")
    with pytest.raises(ValueError, match="would overwrite"):
        cli("inspect", model, "--image", tmp_path / "a.png", "--out", tmp_path / "a.png")
