import json
import shutil

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import chat, cli, metrics, picture_bytes, prepared, write_rows
from tests.training.reference import load_plain, step_loss, train_plainly
from tests.training.test_train import assert_same_run, weights
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.data.media import Reader
from vlm_merger.data.plan import Plan
from vlm_merger.data.store import Store
from vlm_merger.engine import loss
from vlm_merger.engine.ranks import GIB, GPUS
from vlm_merger.evaluation.answering import Answerer
from vlm_merger.families.shapes import Shapes
from vlm_merger.training.config import load_config
from vlm_merger.training.job import Job
from vlm_merger.training.memory import Memory
from vlm_merger.training.packed_model import PackedModel
from vlm_merger.training.train import train


@pytest.fixture
def retrofit(settings, talkative, teacher, tmp_path):
    """Makes the config of a short retrofit."""
    usual = [*settings, f"model={talkative}", f"teacher={teacher}", f"out={tmp_path / 'run'}"]
    return lambda *changes: load_config("retrofit", [*usual, *changes])


def test_the_chunked_divergence_is_pytorchs(monkeypatch):
    monkeypatch.setattr(loss, "CHUNK", 3)
    hidden, taught, weight = torch.randn(8, 5, requires_grad=True), torch.randn(8, 5), 30 * torch.randn(11, 5)
    found = loss.ChunkedCrossEntropy.apply(hidden, weight, taught, 0.5, True, None)
    log_p, log_q = ((states @ weight.T).log_softmax(-1) for states in (hidden, taught))
    expected = 0.5 * F.kl_div(log_p, log_q, reduction="sum", log_target=True)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(total, hidden) for total in (found, expected)))


def test_it_trains_as_with_a_whole_second_model(retrofit):
    train(config := retrofit("pack_tokens=90"))
    torch.testing.assert_close(metrics(config.out, "loss", "grad_norm"), train_plainly(config)[0], rtol=5e-4, atol=0)
    assert all("merger" in name for name in weights(config.out))


def test_what_both_see_alike_is_decoded_and_seen_once(retrofit, talkative, teacher, tmp_path, monkeypatch):
    """Only sides that are multiples of 96 pixels suit both 2×2 and 3×3."""
    for name, size in {"alike": (192, 96), "other": (100, 150)}.items():
        (tmp_path / f"{name}.png").write_bytes(picture_bytes(*size))
    rows = [chat("<image><image><image>?", "Noise", images=["alike.png", "other.png", "alike.png"]), chat("Hi", "Ho")]
    prepared(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "data")
    decode, decoded, features, seen = Reader.decode, [], PackedModel.features, []
    monkeypatch.setattr(Reader, "decode", lambda *arguments: decoded.append(1) or decode(*arguments))
    monkeypatch.setattr(PackedModel, "features", lambda *given: seen.append(len(given[2])) or features(*given))
    monkeypatch.setattr("vlm_merger.training.train.show_first_sample", lambda *_: None)
    train(config := retrofit(f"data={tmp_path / 'data'}", "steps=2", "image.min_pixels=1024"))
    assert (len(decoded), seen) == (2 * 4, 2 * [3, 1])
    torch.testing.assert_close(metrics(config.out, "loss", "grad_norm"), train_plainly(config)[0], rtol=5e-4, atol=0)


def test_the_teacher_has_nothing_to_teach_itself(retrofit, teacher):
    train(config := retrofit(f"model={teacher}", "steps=1"))
    assert metrics(config.out, "loss") == [(0,)]


def test_lora_changes_the_student_alone_and_resumes(retrofit, teacher, tmp_path):
    changes = "train=mergers,llm", "lora.rank=2", "lr=1e-2", "save_every=3", "checkpoint_layers=all"
    train(config := retrofit(*changes))
    store = Store(config.data)
    rows = [store[row] for row in Plan(len(store), 4, 0).rows_of(3)]
    expected = step_loss(*load_plain(tmp_path / "run/checkpoint-3"), rows, teacher)
    assert metrics(config.out)[3]["loss"] == pytest.approx(expected.item(), rel=1e-3)

    shutil.copytree(config.out, tmp_path / "resumed", ignore=shutil.ignore_patterns("checkpoint-4"))
    train(retrofit(*changes, f"out={tmp_path / 'resumed'}"))
    assert_same_run(config.out, tmp_path / "resumed")
    with pytest.raises(ValueError, match="the teacher is another"):
        train(retrofit(*changes, "teacher=null"))


def test_both_keep_the_same_rounds_of_a_long_sample(retrofit):
    lost = set()
    for limit in range(40, 120, 8):
        (packer,) = Job(retrofit(f"max_length={limit}"), 1).packers
        for row, layout in packer.survey:
            if not isinstance(layout, Exception) and len(row.sample.answers) > 1:
                both = packer.pack([packer.encode(layout, Reader(row.roots))])
                assert both.targets.equal(both.teacher.targets)
                assert max(both.lengths[0], both.teacher.lengths[0]) <= limit
                assert ("rounds" in layout.shortened) == (len(layout.sample.turns) < len(row.sample.turns))
                lost.add("rounds" in layout.shortened)
    assert lost == {False, True}


def test_what_a_teacher_cannot_share_is_refused(retrofit, stock):
    with pytest.raises(ValueError, match=r"own ViT and LM, but their model\.language_model\.layers\.0"):
        train(retrofit(f"teacher={stock}"))
    for parts in ("mergers,llm", "mergers,vision"):
        with pytest.raises(ValueError, match="only the mergers and lora may train"):
            retrofit(f"train={parts}")


def test_rows_without_answers_get_the_teachers(retrofit, teacher, media, tmp_path, monkeypatch):
    shutil.copytree(media, root := tmp_path / "home")
    (root / "cut.jpg").write_bytes(picture_bytes(300, 300, kind="JPEG")[:2000])
    rows = [
        {"prompt": "<image>What is this?", "images": ["a.png"]},
        chat("Written", "by a person"),
        chat("<image>One", "", "Two", "", images=["b.png"]),
        chat("<image>Broken", images=["cut.jpg"]),
        {"query": "<video>What moves?", "videos": ["clip.mp4"]},
    ]
    cli("data", "prepare", write_rows(root / "rows.jsonl", rows), "--unanswered", "--out", root / "asked")
    with pytest.raises(ValueError, match=r"4 rows of .* have no answer yet"):
        train(retrofit(f"data={root / 'asked'}"))
    with pytest.raises(ValueError, match="no answer yet"):
        cli("eval", teacher, "--data", root / "asked", "--out", tmp_path / "eval.json")

    answer = "data", "answer", root / "asked", "--model", teacher, "--max-new-tokens", 5, "--out"
    with pytest.raises(ValueError, match="is not part of a set of `data answer`"):
        cli(*answer, root / "asked")
    assert "3 rows are model-labelled, 1 left out" in " ".join(cli(*answer, root / "answered").split())
    with monkeypatch.context() as patch:
        patch.setattr(ModelSource, "load", None)  # only the broken row is tried again, and it needs no model
        cli(*answer, root / "answered")

    store, answerer = Store(root.rename(tmp_path / "moved") / "answered"), Answerer(ModelSource(str(teacher)))
    assert [row.name.partition("row ")[2][0] for row in store] == list("0124")
    assert store[1].sample.turns[1].text == "by a person" and len(store[2].sample.answers) == 2
    for row in (store[0], store[2], store[3]):
        for turn in row.sample.answers:
            prompt = answerer.encode(row.sample.first(turn), Reader(row.roots))
            assert [row.sample.turns[turn].text] == answerer.answer([prompt], 5)
    train(config := retrofit(f"data={store.folder}", "steps=1"))
    assert metrics(config.out, "samples") == [(4,)]


def test_the_estimate_counts_the_teachers_mergers_and_work(settings, talkative, teacher):
    dry = "train", "retrofit", *settings, f"model={talkative}", "--dry-run", "--json", "--gpus", 1
    taught, alone = (json.loads(cli(*dry, f"teacher={source}")) for source in (teacher, "null"))
    mergers = ModelSource(str(teacher)).load().model.visual.mergers
    assert taught["parameters"] - alone["parameters"] == sum(p.numel() for m in mergers for p in m.parameters())
    assert taught["hours"] > 1.3 * alone["hours"] and taught["trainable_parameters"] == alone["trainable_parameters"]


@pytest.mark.parametrize("gpu, recomputed, gib", [("H100", 13, 67), ("A100 40GB", 31, 33)])
def test_the_4b_retrofit_fits_one_gpu_as_the_docs_say(gpu, recomputed, gib):
    config = load_config("retrofit", [])
    shapes = Shapes().with_merger(config.model.spec(), config.model.size)
    memory = Memory(shapes, config, 4_437_815_808 + shapes.merger_parameters, shapes.merger_parameters, ranks=1)
    assert memory.layers_to_recompute(config.pack_tokens, GPUS[gpu].memory) == recomputed
    assert round(memory.peak(config.pack_tokens, recomputed) / GIB) == gib
