import pytest

from vlm_merger.model.errors import UserError
from vlm_merger.workflows.study_config import load_study


def test_every_arm_runs_at_every_combination(tmp_path):
    (file := tmp_path / "mine.yaml").write_text(
        "base: {model: {vision: m}, stages: {stage1: {data: d}}}\n"
        "vary: {model.merger: [mlp, ttr], model.size: [2, 3]}\nbaseline: mlp-2x2\n"
    )
    arms = load_study(file, [], tmp_path)[1]
    assert [(arm.name, arm.model.merger, arm.model.size) for arm in arms] == [
        (f"{merger}-{size}x{size}", merger, size) for merger in ("mlp", "ttr") for size in (2, 3)
    ]
    assert [arm.name for arm in load_study(file, ["vary.model.size=2,4"], tmp_path)[1]][:2] == ["mlp-2x2", "mlp-4x4"]
    arms = load_study("study/tiny", ["vary.stages.stage2.lr=1e-3,2e-3"], tmp_path)[1]
    assert len(arms) == 8 and (arms[1].name, arms[1].stages["stage2"].lr) == ("mlp-2x2-lr2e-3", 2e-3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("vary.model.sise=2,3", "Did you mean 'model.size'"),
        ("vary.model.size=2,2", "twice"),
        ("vary.model.size=[]", "list"),
    ],
)
def test_a_slip_is_named(tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        load_study("study/tiny", [override], tmp_path)
