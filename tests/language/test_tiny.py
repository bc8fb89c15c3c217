"""lm/tiny from the launch script to other people's tools."""

import json
import sys
from pathlib import Path
from random import Random

import pytest
import torch
import yaml

from tests.helpers import OLDEST, ROOT, cli, run, write_rows
from vlm_merger.language.needles import TASKS, Needles
from vlm_merger.language.source import LanguageSource

# Its command, less the twenty seconds in which it would list its own tasks.
HARNESS = """
from functools import partialmethod
from lm_eval.__main__ import cli_evaluate
from lm_eval.tasks import TaskManager
TaskManager.__init__ = partialmethod(TaskManager.__init__, include_defaults=False)
cli_evaluate()
"""


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lm-tiny")
    run(ROOT / "train/launch.sh", "lm", "lm/tiny", f"out={folder / 'run'}", NPROC=1)
    cli("export", folder / "run", "--out", folder / "export")
    return folder


@pytest.fixture(scope="module")
def asked(tiny):
    """Prompts of several lengths, with the run's own continuation of each and its log-likelihood."""
    source, found = LanguageSource(str(tiny / "run")), []
    model, tokenizer = source.load(), source.tokenizer
    for length in (90, 131, 150):
        tokens, (question,) = Needles(tokenizer).problem(TASKS["single_1"], [], length, Random(length), gap=40)
        prompt = torch.tensor([tokens[: question.answer.start]])
        written = model.generate(prompt, max_new_tokens=9)
        labels = written.masked_fill(torch.arange(written.shape[1]) < prompt.shape[1], -100)
        texts = {"prompt": tokenizer.decode(prompt[0]), "answer": tokenizer.decode(written[0, -9:])}
        found.append(texts | {"likelihood": -9 * model(written, labels=labels).loss.item()})
    assert len({row["answer"] for row in found}) == 3
    return found


def test_it_learns_to_read_beyond_its_windows_and_its_export_is_the_same(tiny):
    options = "--samples", 20, "--gap", 60, "--lengths", 160
    for name in ("run", "export"):
        cli("lm", "eval", tiny / name, "--out", tiny / f"{name}.json", *options)
    result, exported = (json.loads((tiny / f"{name}.json").read_text()) for name in ("run", "export"))
    rows = [row for row in result["rows"] if row["task"] in ("single_1", "single_2")]
    digits = [a == b for row in rows for a, b in zip(row["reference"], row["answer"].strip().ljust(7), strict=False)]
    # By digit, where a guess gets a tenth: when so short a run begins to get all seven right depends on rounding.
    assert result["beyond_reach"]["questions"] == 80 and sum(digits) > 0.25 * len(digits)
    assert exported | {"model": result["model"]} == result


def test_an_export_runs_on_the_oldest_transformers_without_our_package(tiny, asked):
    if not OLDEST.is_dir():
        pytest.skip("transformers 5.17 is not installed beside this environment")
    script = Path(__file__).with_name("outsider.py"), tiny / "export", *(row["prompt"] for row in asked)
    done = run(sys.executable, "-P", *script, PYTHONPATH=OLDEST, HF_MODULES_CACHE=tiny / "code")
    assert json.loads(done.stdout) == ["5.17.0", *(row["answer"] for row in asked)]


def test_the_evaluation_harness_finds_our_answers_and_likelihoods(tiny, asked):
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(write_rows(tiny / "tasks/rows.jsonl", asked))}},
        "test_split": "test",
        "doc_to_text": "prompt",
        "doc_to_target": "answer",
        "target_delimiter": "",
    }
    tasks = {
        "written": {"output_type": "generate_until", "generation_kwargs": {"max_gen_toks": 9, "until": []}},
        "likely": {"output_type": "loglikelihood"},
    }
    for name, task in tasks.items():
        (tiny / f"tasks/{name}.yaml").write_text(yaml.safe_dump(shared | task | {"task": name}))
    run(
        sys.executable, "-c", HARNESS, "--model", "hf", "--device", "cpu", "--batch_size", 2,
        "--model_args", f"pretrained={tiny / 'export'},trust_remote_code=True",
        "--tasks", f"{tiny}/tasks/written.yaml,{tiny}/tasks/likely.yaml", "--log_samples",
        "--output_path", tiny / "out", HF_HOME=tiny / "home",
    )  # fmt: skip

    def responses(task):
        lines = next((tiny / "out").rglob(f"samples_{task}_*.jsonl")).read_text().splitlines()
        return [json.loads(line)["filtered_resps"][0] for line in lines]

    assert responses("written") == [row["answer"] for row in asked]
    likelihoods = [float(response[0]) for response in responses("likely")]
    assert likelihoods == pytest.approx([row["likelihood"] for row in asked], abs=1e-4)
