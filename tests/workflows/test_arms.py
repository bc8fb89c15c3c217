"""Arms are varied, dropped and chosen by name, and none trains under another merger's name."""

import pytest

from tests.helpers import cli
from vlm_merger import UserError
from vlm_merger.support.settings import CONFIGS
from vlm_merger.workflows.study_config import load_study

BASE = "base: {model: {vision: m}, stages: {stage1: {data: d}}}\n"
VARY = "vary: {model.merger: [mlp, ttr], model.size: [2, 3]}"


@pytest.fixture
def names(tmp_path):
    def of(study, *overrides):
        if not study.startswith("study/"):
            (tmp_path / "mine.yaml").write_text(BASE + study)
            study = tmp_path / "mine.yaml"
        return [arm.name for arm in load_study(study, overrides, tmp_path)[1]]

    return of


@pytest.mark.parametrize(
    "change", ["arms.mlp-3x3=null", "arms.mlp-3x3=none", "arms={mlp-3x3: null}", "only=ttr_conv-3x3, mlp-2x2"]
)
def test_an_arm_is_dropped(names, change):
    assert names("study/weekend", change) == ["mlp-2x2", "ttr_conv-3x3"]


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


def test_arms_of_vary_are_dropped_and_chosen(names):
    assert names(VARY, "arms.mlp-3x3=null") == ["mlp-2x2", "ttr-2x2", "ttr-3x3"]
    assert names(VARY, "only=ttr-3x3") == ["ttr-3x3"]
    both = "arms: {a: , b: }\nvary: {model.size: [2, 3]}"
    assert names(both, "only=a") == names(both, "arms.b=null") == ["a-2x2", "a-3x3"]
    with pytest.raises(UserError, match="every arm is dropped"):
        names(both, "arms.a=null", "arms.b=null")
    with pytest.raises(UserError, match="made by vary"):
        names(VARY, "arms.mlp-3x3.seeds=1")


def test_an_arm_with_no_body_is_the_base_unless_its_name_says_otherwise(names):
    assert names("arms:\n  plain:\n  ttr-3x3:\n  no-drop:\n") == ["plain", "ttr-3x3", "no-drop"]
    with pytest.raises(UserError, match="mlp-3x3 has the merger ttr_conv"):
        names("arms:\n  mlp-3x3:\n")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("arms.mpl-3x3=null", "no arm 'mpl-3x3' to drop. The arms are mlp-2x2, mlp-3x3, ttr_conv-3x3"),
        ("arms.mpl-3x3.seeds=0", "Did you mean 'mlp-3x3'"),
        ("only=mlp-2x2,mlp-4x4", "no arm 'mlp-4x4' to run. The arms are mlp-2x2, mlp-3x3, ttr_conv-3x3"),
        ("arms.mlp-2x2=null", "baseline 'mlp-2x2' is not among the arms.*baseline=NAME"),
        ("arms.mlp-3x3=", "arms.mlp-3x3: Input should be"),
        ("arms.mlp-3x3.model.size=4", "mlp-3x3 has blocks of 4×4"),
        ("arms.ttr-3x3={}", "ttr-3x3 has the merger ttr_conv"),
        ("arms.MLP_wide={}", "MLP_wide has the merger ttr_conv"),
        ("vary.model.sise=2,3", "Did you mean 'model.size'"),
        ("vary.model.size=2,2", "twice"),
        ("vary.model.size=[]", "list"),
    ],
)
def test_a_slip_is_refused(change, message):
    with pytest.raises(UserError, match=message):
        cli("study", "study/tiny" if change.startswith("vary") else "study/weekend", change, "--dry-run")


def test_every_shipped_arm_is_what_its_name_says(names):
    assert all(names(f"study/{file.stem}") for file in (CONFIGS / "study").glob("*.yaml"))
