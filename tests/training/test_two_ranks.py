"""Two CPU ranks through the real DeepSpeed engine, against plain PyTorch."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import vlm_merger
from tests.helpers import chat, cli, encode, metrics, picture_bytes, prepared, run_on_two_ranks, write_rows
from tests.training.reference import load_plain, mean_loss, train_plainly
from tests.training.test_train import assert_same_run, poisoned, weights
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.tiny import write_random_model
from vlm_merger.data.store import Store
from vlm_merger.training.config import load_config

ZERO = [1, 2, 3]
# ZeRO-1 and 2 are one class, which treats frozen and unused weights alike in both.
AGAINST_PYTORCH = [("stage2", 1), ("stage2", 2), ("stage2", 3), ("stage1", 1), ("stage1", 3)]
AGAINST_PYTORCH += [("lopsided", 2), ("lopsided", 3), ("retrofit", 2), ("retrofit", 3), ("skipping", 3)]
BUCKETS = {"reduce_bucket_size": 2e4, "stage3_prefetch_bucket_size": 2e4}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
# Left alone, ZeRO-3 would keep all of a tiny model's weights whole, which it never does at a real size.
SHARDED = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
FAMILIES = {
    "qwen3_5": ["model.size=3", "train=mergers,llm,vision", "checkpoint_layers=2"],
    "qwen3_5_moe": ["model.size=3", "lora.rank=2"],
    "smolvlm": ["model.size=2", "model.shrink=2", "train=mergers,llm,vision"],
}


@pytest.fixture(scope="module")
def runs(settings, media, mixed, pages, stock, model, elastic, teacher, tmp_path_factory):
    """The folder of all runs, and each one's settings."""
    folder = tmp_path_factory.mktemp("two-ranks")
    lopsided = [
        chat("Text", "only, and quite a bit of it"),
        chat("<image><video>", "a", images=["a.png"], videos=["clip.mp4"]),
    ]
    prepared(write_rows(folder / "lopsided.jsonl", lopsided), folder / "lopsided", media_root=media)
    (folder / "cut.jpg").write_bytes(picture_bytes(300, 300, kind="JPEG")[:2000])
    prepared(
        write_rows(folder / "cut.jsonl", [chat("Text", "only"), chat("<image>", "a", images=["cut.jpg"])]),
        folder / "cut",
    )
    cli("export", model, "--boldness", 3, "--out", folder / "skips")
    broken, nan_data = poisoned(model, folder)

    rows = mixed.parent / "rows.jsonl"
    cli("data", "prepare", rows, "--media-root", media, "--held-out", 5, "--out", folder / "split")

    def own(name, options):
        (folder / f"{name}.json").write_text(json.dumps({"zero_optimization": BUCKETS | options}))
        return f"deepspeed={folder / name}.json"

    sharded = own("sharded", SHARDED)
    plans = {"validated": ["zero=3", sharded, f"data={folder / 'split'}", "validate_every=1", "steps=2"]}
    for zero in ZERO:
        packing = [f"zero={zero}", "pack_tokens=90", "checkpoint_layers=2", *([sharded] if zero == 3 else [])]
        kinds = {
            "stage2": [*packing, "save_every=2"],
            "stage1": [*packing, "train=mergers", "steps=2"],
            "retrofit": [*packing, "train=mergers", f"model={elastic}", f"teacher={teacher}", "steps=3"],
            "skipping": [*packing, f"model={folder / 'skips'}", f"data={pages}", "train=mergers,llm,vision", "steps=2"],
            "lopsided": [f"zero={zero}", f"data={folder / 'lopsided'}", "steps=2", "train=mergers,llm,vision"],
        }
        plans |= {f"{kind}-{zero}": changes for kind, changes in kinds.items() if (kind, zero) in AGAINST_PYTORCH}
        plans[f"bf16-{zero}"] = [*packing, "dtype=bfloat16", f"steps={max(4, zero + 2)}", "save_every=1", "keep=9"]
        plans[f"resumed-{zero}"] = plans[f"bf16-{zero}"]
        nan = f"model={broken}", f"data={nan_data}", "steps=2", "dtype=bfloat16", "max_bad_steps=1"
        plans[f"nan-{zero}"] = [f"zero={zero}", *nan]
    plans["cut"] = ["zero=3", f"data={folder / 'cut'}", "steps=2"]
    plans["lora"] = ["zero=3", sharded, "lora.rank=3", "steps=2", "save_every=1", "checkpoint_layers=all"]
    plans["lora"].append(f"model={folder / 'stage2-1'}")  # so it also saves frozen weights that differ from the base
    plans["lora-resumed"] = plans["lora"]
    for zero in (2, 3):
        offload = own(f"offload-{zero}", {"stage": zero} | OFFLOAD)
        plans[f"offload-{zero}"] = [f"zero={zero}", offload, "steps=2", "save_every=1"]
        plans[f"offload-resumed-{zero}"] = plans[f"offload-{zero}"]
    plans["odd"] = [f"model={{vision: {stock}, options: {{ridge: scalar}}}}", "zero=2", "steps=2"]
    for family, changes in FAMILIES.items():
        write_random_model(folder / f"stock-{family}", family)
        source = f"model={{vision: {folder}/stock-{family}}}"
        plans[family] = [source, *changes, "zero=3", sharded, "steps=2", "pack_tokens=120"]
    plans = {name: [*settings, f"out={folder / name}", *changes] for name, changes in plans.items()}

    copies = {f"resumed-{zero}": f"bf16-{zero}/checkpoint-{zero + 1}" for zero in ZERO}
    copies["lora-resumed"] = "lora/checkpoint-1"
    copies |= {f"offload-resumed-{zero}": f"offload-{zero}/checkpoint-1" for zero in (2, 3)}
    run_on_two_ranks(folder, "stage2", plans, {name: folder / copy for name, copy in copies.items()})
    return folder, plans


def outcome(folder):
    return json.loads((folder / "outcome.json").read_text())


@pytest.fixture(scope="module")
def plain_runs():
    """By kind, since they know no ZeRO."""
    return {}


@pytest.mark.parametrize(("name", "zero"), AGAINST_PYTORCH)
def test_losses_norms_and_weights_are_plain_pytorchs(runs, plain_runs, name, zero):
    out, config = runs[0] / f"{name}-{zero}", load_config("stage2", runs[1][f"{name}-{zero}"])
    optimizer = "DeepSpeedZeroOptimizer_Stage3" if zero == 3 else "DeepSpeedZeroOptimizer"
    assert outcome(out) == {"steps": [[optimizer, zero, 2]] * config.steps, "error": None}
    if name not in plain_runs:
        plain_runs[name] = train_plainly(config)
    history, expected = plain_runs[name]
    torch.testing.assert_close(metrics(out, "loss", "grad_norm"), history, rtol=2e-4, atol=0)

    before, after = (dict(ModelSource(str(source)).load().named_parameters()) for source in (config.model, out))
    declared = {name for name, parameter in expected.named_parameters() if parameter.requires_grad}
    assert {name for name in before if not torch.equal(before[name], after[name])} == declared == weights(out).keys()
    moves = [
        torch.cat([(end[name] - before[name]).flatten() for name in declared])
        for end in (after, dict(expected.named_parameters()))
    ]
    assert (moves[0] - moves[1]).norm() < 0.02 * moves[1].norm()


@pytest.mark.parametrize("zero", ZERO)
def test_bfloat16_follows_float32(runs, zero):
    found, expected = (metrics(runs[0] / f"{name}-{zero}", "loss", "grad_norm")[:3] for name in ("bf16", "stage2"))
    torch.testing.assert_close(found, expected, rtol=0.03, atol=0)


@pytest.mark.parametrize(
    "unbroken, resumed", [*((f"bf16-{zero}", f"resumed-{zero}") for zero in ZERO), ("lora", "lora-resumed")]
)
def test_resuming_is_exact_before_at_and_after_an_epochs_end(runs, unbroken, resumed):
    assert metrics(runs[0] / resumed)[0] == metrics(runs[0] / unbroken)[0]  # with its time, so it was not run again
    assert_same_run(runs[0] / unbroken, runs[0] / resumed)


def test_one_rank_at_zero_1_resumes_two_at_zero_3(runs, tmp_path):
    shutil.copytree(runs[0] / "stage2-3", tmp_path / "run", ignore=shutil.ignore_patterns("checkpoint-4"))
    vlm_merger.train("stage2", [*runs[1]["stage2-3"], "zero=1", "deepspeed=null", f"out={tmp_path / 'run'}"])
    assert metrics(tmp_path / "run")[0] == metrics(runs[0] / "stage2-3")[0]  # with its time, so it was not run again
    torch.testing.assert_close(
        *(metrics(out, "loss", "grad_norm") for out in (tmp_path / "run", runs[0] / "stage2-3")), rtol=1e-5, atol=0
    )
    torch.testing.assert_close(weights(tmp_path / "run"), weights(runs[0] / "stage2-3"), rtol=0, atol=2e-5)


@pytest.mark.parametrize("zero", ZERO)
def test_one_ranks_nan_reaches_no_weights(runs, zero):
    out = runs[0] / f"nan-{zero}"
    assert "step 2 is not finite" in outcome(out)["error"] and "nan.jsonl, row 1" in outcome(out)["error"]
    assert metrics(out, "step", "loss") == [(1, None)]
    before = ModelSource(load_config("stage2", runs[1][f"nan-{zero}"]).model).load(torch.bfloat16).state_dict()
    assert all(torch.equal(tensor, before[name].float()) for name, tensor in weights(out).items())


def test_validation_at_zero_3_is_right_and_leaves_training_alone(runs):
    config = load_config("stage2", runs[1]["validated"])
    torch.testing.assert_close(metrics(config.out, "loss", "grad_norm"), train_plainly(config)[0], rtol=2e-4, atol=0)
    vlm, preprocessing = load_plain(config.out)
    samples = [encode(preprocessing.encoder(), row) for row in Store(config.data, "held_out")]
    (found,) = metrics(config.out)[-1]["validation"].values()
    assert found == pytest.approx(mean_loss(vlm, samples, preprocessing).item(), rel=1e-5)


def test_ranks_stay_in_step_when_one_skips_its_only_row(runs):
    lines = metrics(runs[0] / "cut")
    assert [line["samples"] for line in lines] == [1, 1] and "cut.jsonl, row 1" in lines[0]["skipped"][0]


def test_a_mid_run_zero_3_checkpoint_exports_with_the_right_names(runs, model, tmp_path):
    cli("export", runs[0] / "stage2-3/checkpoint-2", "--out", tmp_path / "export")
    exported = load_file(tmp_path / "export/model.safetensors")
    assert exported.keys() == load_file(model / "model.safetensors").keys()
    assert all(
        torch.equal(exported[name], tensor) for name, tensor in weights(runs[0] / "stage2-3/checkpoint-2").items()
    )


def engine_facts(folder):
    return json.loads((folder / "engine.json").read_text())


@pytest.mark.parametrize("name", [*FAMILIES, "odd", "offload-2", "offload-3"])
def test_sharded_offloaded_and_padded_runs_take_one_ranks_steps(runs, name, tmp_path):
    vlm_merger.train("stage2", [*runs[1][name], "zero=1", "deepspeed=null", f"out={tmp_path / 'run'}"])
    found, expected = (metrics(out, "loss", "grad_norm") for out in (runs[0] / name, tmp_path / "run"))
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=0)


@pytest.mark.parametrize("zero", [2, 3])
def test_an_offloaded_optimizer_resumes_exactly(runs, zero):
    assert metrics(runs[0] / f"offload-resumed-{zero}")[0] == metrics(runs[0] / f"offload-{zero}")[0]  # with its time
    assert_same_run(runs[0] / f"offload-{zero}", runs[0] / f"offload-resumed-{zero}")


@pytest.mark.parametrize("name", ["stage1-3", "stage2-3", "retrofit-3", *FAMILIES])
def test_zero_3_shards_every_weight_before_the_model_is_moved(runs, name):
    facts = engine_facts(runs[0] / name)
    assert (facts["kept whole"], facts.get("moved whole", 0)) == (0, 0)
    assert engine_facts(runs[0] / "stage2-2")["moved whole"] > 0


def test_the_weights_after_one_of_odd_size_are_aligned(runs):
    assert any(tensor.numel() == 1 for tensor in weights(runs[0] / "odd").values())
    assert engine_facts(runs[0] / "odd")["unaligned"] == 0


@pytest.mark.parametrize("zero", ZERO)
def test_zeros_own_group_waits_as_long_as_ours(runs, zero):
    assert engine_facts(runs[0] / f"stage2-{zero}")["minutes"] == 120
