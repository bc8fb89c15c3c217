"""Has a release write a small set of every stored format, and list its Python names.

    git worktree add ../release COMMIT
    PYTHONPATH=../release python -P tests/released/write.py tests/released/COMMIT.tar.xz

It uses only what the first release had.
"""

import ast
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
from vlm_merger.data.synth import write_video
from vlm_merger.evaluation.answering import Answerer, model_inputs, question_about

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
    return answerer.model(**model_inputs([prompt], answerer.preprocessing)).logits[0, -1, :16].tolist()


def write_all():
    write_random_qwen3_vl(Path("stock"), ["What is this? Number"], VISION, TEXT)
    write_data()
    cli("assemble --vision stock --out model")
    cli("assemble --vision stock --merger ttr_multi --sizes 2,3,4 --out elastic-model")
    cli(f"train stage1 model=model {STAGE} out=stage1")
    expected = {"training": {}, "names": public_names()}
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
    Path("expected.json").write_text(json.dumps(expected))


def public_names():
    """By module, what it defines, with the parameters of each function, method and dataclass."""

    def defined(body, prefix=""):
        for node in body:
            if isinstance(node, ast.FunctionDef):
                yield prefix + node.name, [a.arg for a in node.args.args + node.args.kwonlyargs if a.arg != "cls"]
            elif isinstance(node, ast.ClassDef):
                is_dataclass = any("dataclass" in ast.unparse(decorator) for decorator in node.decorator_list)
                yield node.name, [n.target.id for n in node.body if is_dataclass and isinstance(n, ast.AnnAssign)]
                yield from defined([n for n in node.body if isinstance(n, ast.FunctionDef)], f"{node.name}.")
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                targets = getattr(node, "targets", None) or [node.target]
                yield from ((n.id, []) for target in targets for n in ast.walk(target) if isinstance(n, ast.Name))

    root = Path(vlm_merger.__file__).parent
    return {
        ".".join(file.relative_to(root.parent).with_suffix("").parts): {
            name: parameters
            for name, parameters in defined(ast.parse(file.read_text()).body)
            if name.endswith(".__init__") or not name.rpartition(".")[2].startswith("_")
        }
        for file in sorted(root.rglob("[!_]*.py"))
    }


def anonymous(member):
    return None if member.name.endswith((".html", ".lock")) else member.replace(uname="", gname="", deep=False)


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_all()
        with tarfile.open(archive, "w:xz") as packed:
            packed.add(".", filter=anonymous)
