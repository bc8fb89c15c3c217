import pytest

from vlm_merger.checkpoints.tiny import write_random_model
from vlm_merger.support.files import read_json
from vlm_merger.workflows.photo_demo import run_photo_demo


def test_the_demo_trains_both_stages_and_then_only_answers(media, tmp_path, capsys, monkeypatch):
    write_random_model(tmp_path / "stock", "idefics3")
    small = [
        f"model.vision={tmp_path / 'stock'}",
        "model.size=8",
        "model.max_pixels=4096",
        "rows={train: 4, held_out: 2}",
    ]
    run_photo_demo(demo := tmp_path / "demo", overrides=small)
    printed = capsys.readouterr()
    assert (
        printed.err.index("On this machine it takes about") < printed.err.index("Training")
        and (demo / "report.html").exists()
    )
    assert "The stock model, from 4 visual tokens" in printed.out and "With TTR+conv, from 1 visual" in printed.out
    result = read_json(demo / "eval.json")
    assert [stage["trained"] for stage in result["training"]] == [["mergers"], ["mergers", "llm (LoRA)"]]
    assert result["trained_on"] == 0 and "blind_accuracy" in result

    monkeypatch.setattr("vlm_merger.workflows.steps.evaluate", lambda *_: pytest.fail("scored again"))
    run_photo_demo(demo, media / "a.png", "What?", small)
    assert "a.png: What?" in (again := capsys.readouterr().err) and "Training" not in again
