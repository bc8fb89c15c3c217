"""Has a release write a small set of every stored format.

    git worktree add ../release COMMIT
    PYTHONPATH=../release python -P tests/released/write.py tests/released/COMMIT.tar.xz

It uses only what the first release had, but for `write_later_formats`.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from PIL import Image
from typer.testing import CliRunner

import vlm_merger
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.tiny import write_random_qwen3_vl
from vlm_merger.cli.main import app
from vlm_merger.data.synthetic.sets import write_video
from vlm_merger.evaluation.answering import Answerer, question_about

VISION = {
    "depth": 2, "hidden_size": 8, "intermediate_size": 16, "num_heads": 1, "num_position_embeddings": 16,
    "deepstack_visual_indexes": [0],
}  # fmt: skip
TEXT = {
    "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.3,
}  # fmt: skip
STAGE = "data=data batch_size=2 steps=4 save_every=2 dtype=float32 lr=1e-2 workers=0"
CACHE = "feature_cache.folder=features feature_cache.max_gb=1"
SMALL_LM = "model.width=16 model.mlp_width=16 model.head_width=16 batch_size=2 steps=4 save_every=2"
TRAINING = {
    "run": f"train stage2 model=model {STAGE} {CACHE}",
    "lora": f"train stage2 model=stage1 {STAGE} lora.rank=2",
    "elastic": f"train retrofit model=elastic-model teacher=stock {STAGE}",
    "lm": f"lm train lm/tiny {SMALL_LM}",
}
STUDY = {
    "base": {
        "model": {"vision": "stock"},
        "stages": {"stage1": {"data": "data", "steps": 2, "batch_size": 2, "dtype": "float32", "workers": 0}},
        "eval": {"max_new_tokens": 3},
    },
    "arms": {"mlp": {"model": {"merger": "mlp", "size": 2}}, "mean": {"model": {"merger": "mean"}}},
}


def cli(command):
    done = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def write_data():
    pictures = [Image.radial_gradient("L").rotate(30 * n).crop((0, 9 * n, 100 + 9 * n, 110)) for n in range(7)]
    rows = []
    for number, picture in enumerate(pictures):
        picture.save(f"{number}.png")
        turns = [("user", "<image>What is this?"), ("assistant", f"Number {number}"), ("user", "?"), ("assistant", "!")]
        rows.append({"messages": [{"role": r, "content": text} for r, text in turns], "images": [f"{number}.png"]})
    write_video(Path("clip.mp4"), [picture.convert("RGB").resize((96, 64)) for picture in pictures])
    rows.append({"query": "<video>What moves?", "response": " A ring\n", "videos": ["clip.mp4"]})
    rows.append({"system": "Be brief.", "query": "Hello", "response": "Hello"})
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    cli("data prepare rows.jsonl --held-out 2 --workers 1 --out data")


@torch.no_grad()
def last_logits(model, **sizes):
    answerer = Answerer(ModelSource(model), device="cpu", **sizes)
    prompt = answerer.encode(question_about("What is this?", ["0.png"], ["clip.mp4"]))
    return answerer.model(**answerer.preprocessing.model_inputs([prompt])).logits[0, -1, :16].tolist()


def write_all():
    write_random_qwen3_vl(Path("stock"), ["What is this? Number"], VISION, TEXT)
    write_data()
    cli("assemble --vision stock --out model")
    cli("assemble --vision stock --merger ttr_multi --sizes 2,3,4 --out elastic-model")
    cli(f"train stage1 model=model {STAGE} out=stage1")
    expected = {"training": {}}
    for name, command in TRAINING.items():
        cli(f"{command} out={name}")
        cli(f"export {name} --out {name}-export")
        lines = map(json.loads, Path(name, "metrics.jsonl").read_text().splitlines())
        expected["training"][name] = {"command": command, "steps": [[n["loss"], n["grad_norm"]] for n in lines]}
        shutil.rmtree(f"{name}/checkpoint-4")  # as a kill before the last save leaves it
    expected["logits"] = {name: last_logits(name) for name in ("stock", "run", "lora", "run-export", "elastic-export")}
    expected["elastic logits"] = last_logits("elastic-export", size=4, video_size=2)
    for name in ("run", "elastic"):
        cli(f"eval {name}-export --data data --max-new-tokens 4 --blind --out {name}.json")
    cli("compare run.json elastic.json --out comparison")
    cli("lm eval lm-export --lengths 96 --samples 2 --out lm.json")
    Path("study.yaml").write_text(json.dumps(STUDY))
    cli("study study.yaml --out study")
    expected["budget"] = json.loads(cli("budget --video 640x480x8 --model run-export --json"))
    expected["inspection"] = json.loads(cli("inspect run-export --image 0.png --json"))
    if hasattr(vlm_merger, "retrofit"):
        expected["later"] = write_later_formats()
    Path("expected.json").write_text(json.dumps(expected))


def write_later_formats():
    """Returns the commands, which a later release must be able to run again."""
    Path("photos").mkdir()
    for number in range(12):
        Image.radial_gradient("L").crop((9 * number, 0, 200, 190)).resize((192, 192)).save(f"photos/{number}.png")
    cli("data prepare photos --prompt What? --unanswered --held-out 4 --workers 1 --out unanswered")
    commands = {
        "answered": "data answer unanswered --model stock --max-new-tokens 3 --out answered",
        "sweep": "sweep stock --data unanswered --max-new-tokens 3 --visual-tokens 16 --out sweep",
        "retrofit": "retrofit stock photos --prompt What? --size 3 --held-out 4 --max-new-tokens 3 steps=2 "
        "--out retrofit",
        "answers.csv": "ask stock What? --max-new-tokens 3 --each photos --out answers.csv",
    }
    for command in commands.values():
        cli(command)
    return commands


def anonymous(member):
    return None if member.name.endswith((".html", ".lock", ".pdf")) else member.replace(uname="", gname="", deep=False)


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_all()
        with tarfile.open(archive, "w:xz") as packed:
            packed.add(".", filter=anonymous)
