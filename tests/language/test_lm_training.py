"""`lm train`, against plain PyTorch and against itself when broken off."""

import json
import re
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import ROOT, cli, metrics, run, run_on_two_ranks
from tests.training.test_train import assert_same_run, weights
from vlm_merger.language.recipe import LMConfig, load_config
from vlm_merger.language.source import LanguageSource
from vlm_merger.language.train import LMJob
from vlm_merger.model.lm_modeling import SparseLMForCausalLM
from vlm_merger.support.settings import all_keys


def job_of(settings, *changes):
    return LMJob(load_config("lm/tiny", [*settings, *changes]), ranks=1)


def sequences(job, step):
    return [found for row in job.plan.rows_of(step) for found in job.samples(step, row)]


def train_plainly(job):
    config, losses = job.config, []
    torch.manual_seed(config.seed)
    model = SparseLMForCausalLM(job.architecture)
    spared = [p for name, p in model.named_parameters() if name.endswith(("norm.weight", "embed_tokens.weight"))]
    others = [p for p in model.parameters() if all(p is not other for other in spared)]
    groups = [{"params": spared, "weight_decay": 0}, {"params": others, "weight_decay": config.weight_decay}]
    optimizer = torch.optim.AdamW(groups, betas=config.betas)
    for step in range(job.steps):
        tokens = torch.tensor([sequence.tokens for sequence in sequences(job, step)])
        labels = torch.full_like(tokens, -100)
        for row, sequence in enumerate(sequences(job, step)):
            labels[row, sequence.supervised] = tokens[row, sequence.supervised]
        losses.append(F.cross_entropy(model(tokens[:, :-1]).logits.mT, labels[:, 1:]))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm)
        for group in optimizer.param_groups:
            group["lr"] = config.lr * config.lr_factor(step, job.steps)
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses], dict(model.named_parameters())


def assert_plain(out, job):
    losses, parameters = train_plainly(job)
    assert [loss for (loss,) in metrics(out, "loss")] == pytest.approx(losses, rel=1e-4)
    found = weights(out)  # by norm, since Adam magnifies the rounding of a gradient near zero
    assert all((found[name] - wanted).norm() < 2e-4 * wanted.norm() for name, wanted in parameters.items())


def test_it_trains_as_plain_pytorch_does(lm_run, lm_settings):
    job = job_of(lm_settings)
    assert_plain(lm_run, job)
    assert metrics(lm_run, "length", "tokens") == [(40, 240), (57, 171), (81, 243), (96, 192), (96, 288)]
    held_out = torch.tensor([job.corpus.read(96 * row, 97) for row in job.held_out])
    loss = LanguageSource(str(lm_run)).load()(held_out, labels=held_out).loss.item()
    assert metrics(lm_run)[-1]["validation"] == {"text": pytest.approx(loss, rel=1e-5)}
    assert not {row for step in range(20) for row in job.plan.rows_of(step)} & set(job.held_out)


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_needles_take_their_share_and_only_their_answers_count(lm_run, lm_settings, share):
    job = job_of(lm_settings, f"needles.share={share}", "steps=50", "ramp.start=null")
    decode, whole = job.corpus.tokenizer.decode, job.corpus.tokenizer.decode(job.corpus.read(0, len(job.corpus)))
    found = [sequence for step in range(50) for sequence in sequences(job, step)]
    mixed = [sequence for sequence in found if "Recall:" in decode(sequence.tokens)]
    assert len(mixed) / len(found) == pytest.approx(share, abs=0.08)
    for tokens, supervised in found:
        answers = [line.rpartition(" is")[2] for line in decode(tokens).split("\nRecall:")[1:]]
        assert decode([tokens[at] for at in supervised]) == ("".join(answers) or decode(tokens[1:]))
        assert answers or decode(tokens) in whole


def test_it_resumes_to_the_bit_and_only_as_the_same_run(lm_run, lm_settings, tmp_path):
    shutil.copytree(lm_run, out := tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint-[345]"))
    (tmp_path / "other.txt").write_text("Other text. " * 500)
    for change, message in [
        ("attention.kind=mean", "attention.kind was ttr_conv"),
        (f"data={tmp_path}/other.txt", "data is another"),
    ]:
        with pytest.raises(ValueError, match=f"cannot be resumed: .*{message}"):
            cli("lm", "train", "lm/tiny", *lm_settings, f"out={out}", change)
    cli("lm", "train", "lm/tiny", *lm_settings, f"out={out}", "workers=1", "checkpoint_layers=1")
    assert_same_run(lm_run, out)


def test_two_ranks_train_and_resume_under_every_zero_stage(lm_run, lm_settings, tmp_path):
    """A step's three rows leave one rank an idle pack."""
    plans = {f"zero{zero}": [f"zero={zero}", "weight_decay=0.5", "validate_every=2"] for zero in (1, 2, 3)}
    plans["zero2"] += ["attention.kind=attention", "model.tied=false"]
    plans["zero3"] += ["checkpoint_layers=1"]
    plans["regrouped"] = ["zero=3"]
    plans["bf16"] = plans["resumed"] = ["zero=3", "dtype=bfloat16", "save_every=2", "keep=9", "attention.kind=concat"]
    copies = {"regrouped": lm_run / "checkpoint-2", "resumed": tmp_path / "bf16/checkpoint-2"}
    plans = {name: [*lm_settings, f"out={tmp_path / name}", *changes] for name, changes in plans.items()}
    run_on_two_ranks(tmp_path, "lm/tiny", plans, copies)
    for name, zero in [("zero1", 1), ("zero2", 2), ("zero3", 3), ("regrouped", 3)]:
        outcome = json.loads((tmp_path / name / "outcome.json").read_text())
        assert outcome["error"] is None and outcome["steps"][-1][1:] == [zero, 2]
        assert_plain(tmp_path / name, job_of(plans[name]))
    assert_same_run(tmp_path / "bf16", tmp_path / "resumed")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("attention.kind=ttt", "Unknown attention 'ttt'"),
        ("attention.ridge_init=0.001", "ridge_floor < ridge_init"),
        ("top_k=3", "Did you mean 'attention.top_k'"),
        ("length=9999", r"essays\.txt has [\d,]+ tokens: too few"),
        ("ramp.start=20", "No needle fits in 20 tokens"),
        ("tokenizer=/no/such/folder", "not a folder or a hub id"),
    ],
)
def test_a_mistake_is_named_before_the_first_step(lm_settings, tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        cli("lm", "train", "lm/tiny", *lm_settings, f"out={tmp_path}", change)
    assert not (tmp_path / "run.json").exists()


def test_each_kind_of_model_is_sent_to_its_own_commands(lm_run, model, tmp_path):
    with pytest.raises(ValueError, match="is a language model"):
        cli("ask", lm_run, "Hello?")
    with pytest.raises(ValueError, match="not a model of `vlm-merger lm train`"):
        cli("lm", "eval", model, "--out", tmp_path / "eval.json")
    shutil.copytree(lm_run / "checkpoint-5", tmp_path / "checkpoint-5")
    with pytest.raises(ValueError, match="needs its own run's tokenizer"):
        cli("export", tmp_path / "checkpoint-5", "--out", tmp_path / "export")


def test_the_docs_name_every_key():
    docs = (ROOT / "docs/language.md").read_text()
    named, keys = set(re.findall(r"`([\w.]+)`", docs)), all_keys(LMConfig)
    assert [key for key in keys if key not in named and not any(other.startswith(f"{key}.") for other in keys)] == []


def test_vision_commands_import_nothing_of_it():
    modules = "cli.main", "training.train", "checkpoints.export", "workflows.compare", "workflows.demo"
    code = f"import sys, {', '.join(f'vlm_merger.{name}' for name in modules)}; print(*sys.modules)"
    assert "vlm_merger.language" not in run(sys.executable, "-c", code, fresh=True).stdout
