"""Against a real vLLM, in an environment of its own. `make test-vllm VLLM=DIR` runs these."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from openai import BadRequestError

from benchmarks.vllm_server import BIN, LOOPBACK, serving
from tests.helpers import run, write_clip
from tests.search.stock_settings import case_of
from tests.serving.models import (
    PICTURES,
    REPEATING,
    VIDEOS,
    Reference,
    ask,
    conversations,
    export_of,
    inline,
    worst_error,
)
from vlm_merger.search.deploying import usage_of

pytestmark = pytest.mark.vllm
KINDS = ("ttr", "ttr_conv", "ttr_multi", "mean", "attention", "ldp", "custom")
BF16 = ("qwen3_5", "qwen3_5_moe")  # vLLM's linear attention takes nothing else on a CPU
EXPORTS = {
    **{kind: {"vision": "qwen3_vl", "merger": kind} for kind in KINDS},
    **{name: {"vision": name} for name in ("qwen3_vl_moe", "idefics3", "smolvlm", *BF16)},
    "no-deepstack": {"vision": "qwen3_vl", "deepstack": False},
    "inherited-elastic": {"vision": "qwen3_vl", "merger": "ttr_multi", "sizes": [2, 3, 4], "inherit": True},
    "shrunk": {"vision": "qwen3_vl", "merger": "mlp", "size": 2, "shrink": 1.5},
    "poured": {"vision": "siglip", "llm": "llama", "max_pixels": 40_000},
    "smol-mlp": {"vision": "idefics3", "merger": "mlp", "inherit": True},
    "smol-drop": {"vision": "idefics3", "merger": "drop", "size": 8, "inherit": True},
    "smol-shrunk": {"vision": "idefics3", "merger": "mlp", "size": 2, "shrink": 2},
    "smol-elastic": {"vision": "smolvlm", "merger": "ttr_multi", "sizes": [2, 3, 4]},
}
SKIPPING = {
    f"skipping-{name}": {"merger": "mlp", "skip_repeats": True} | assembly
    for name, assembly in {
        "qwen3_vl": {"vision": "qwen3_vl", "size": 2},
        "qwen-bold-ttr": {"vision": "qwen3_vl", "merger": "ttr_conv", "boldness": 3},
        "qwen3_vl_moe": {"vision": "qwen3_vl_moe", "size": 2},
        "qwen3_5": {"vision": "qwen3_5", "size": 2},
        "poured": {"vision": "siglip", "llm": "llama", "size": 2, "max_pixels": 40_000},
        "idefics3": {"vision": "idefics3", "size": 2},
        "smolvlm-bold": {"vision": "smolvlm", "size": 2, "boldness": 3},
        "smolvlm-careful-ttr": {"vision": "smolvlm", "merger": "ttr_conv", "boldness": 1},
        "smol-shrunk": {"vision": "idefics3", "size": 2, "shrink": 2},
    }.items()
}
STOCK = {
    "stock-qwen3_vl": {"vision": "qwen3_vl", "merger": "mlp", "size": 3},
    "stock-qwen3_vl_moe": {"vision": "qwen3_vl_moe", "merger": "mlp", "size": 4},
    "stock-idefics3": {"vision": "idefics3", "merger": "mlp", "size": 2},
    "stock-smolvlm": {"vision": "smolvlm", "merger": "mlp", "size": 8},
}


def in_vllm(folder, media, repeating, exports, **variables):
    """Each export's case, and its answers or its traceback."""

    def asked(name):
        if name in SKIPPING:
            return conversations(repeating, REPEATING)
        return conversations(media, PICTURES if name in STOCK else PICTURES + VIDEOS)

    cases = {
        name: {
            "folder": str(export_of(folder / name, **assembly)),
            "conversations": asked(name),
            "engine": {
                "dtype": "bfloat16" if name.endswith(BF16) else "float32",
                "trust_remote_code": name == "custom" or "VLLM_PLUGINS" in variables,
            },
        }
        for name, assembly in exports.items()
    }
    (file := folder / "cases").write_text(json.dumps(cases))
    script, variables = Path(__file__).with_name("in_vllm.py"), LOOPBACK | variables
    run(BIN / "python", script, file, timeout=3600, VLLM_ENABLE_V1_MULTIPROCESSING=0, **variables)
    return {name: (case, json.loads((folder / f"{name}.json").read_text())) for name, case in cases.items()}


@pytest.fixture(scope="module")
def answers(request, media, repeating, tmp_path_factory):
    """One process serves all the exports that were selected, since vLLM is slow to import."""
    chosen = {item.callspec.params.get("name") for item in request.session.items if hasattr(item, "callspec")}
    exports = {name: assembly for name, assembly in (EXPORTS | SKIPPING | STOCK).items() if name in chosen}
    return in_vllm(tmp_path_factory.mktemp("served"), media, repeating, exports)


@pytest.mark.parametrize("name", EXPORTS | SKIPPING | STOCK)
def test_log_probabilities_are_transformers(answers, name):
    case, found = answers[name]
    assert isinstance(found, list), found
    reference, errors = Reference(case["folder"]), []
    for conversation, answer in zip(case["conversations"] * 2, found, strict=True):
        prompt, expected = reference.logprobs(conversation, answer["tokens"])
        assert answer["prompt"] == prompt
        errors.append(worst_error(expected, answer["logprobs"]))
    print(f"{name}: {max(errors):.1e}")
    assert max(errors) < (0.1 if name.endswith(BF16) else 1e-3)
    if name not in STOCK and not name.endswith(BF16):  # whose cache has blocks longer than these prompts
        assert found[-1]["cached"] > 0 and len(found[-1]["prompt"]) > 48


def test_without_the_plugin_it_is_refused(media, repeating, tmp_path):
    names = "no-deepstack", "idefics3", "skipping-qwen3_vl", "skipping-idefics3"
    exports = {name: (EXPORTS | SKIPPING)[name] for name in names}
    for _, found in in_vllm(tmp_path, media, repeating, exports, VLLM_PLUGINS="").values():
        assert "Serve it with vlm-merger's vLLM plugin" in found


@pytest.mark.parametrize("served", ["ttr_conv", "stock-qwen3_vl"])
def test_the_cards_command_serves_the_openai_client(served, media, tmp_path):
    folder = export_of(tmp_path / "export", **(EXPORTS | STOCK)[served])
    line = re.search(r"^vllm (serve .*)", (folder / "README.md").read_text(), re.M)[1]
    command = shlex.split(line.replace("path/to/this/folder", str(folder)))
    small = "--dtype=float32 --enforce-eager --max-model-len=1024 --max-num-seqs=4 --max-num-batched-tokens=48"
    write_clip(tmp_path / "clip.mp4", frames=120)  # longer than the export's `max_frames`
    for name in "abc":
        (tmp_path / f"{name}.png").symlink_to(media / f"{name}.png")
    asked, reference = conversations(tmp_path, PICTURES + VIDEOS), Reference(folder)

    small += " --return-tokens-as-token-ids --trust-request-mm-kwargs"
    with serving(BIN / "vllm", *command, *small.split()) as client:
        replies = list(ThreadPoolExecutor(len(asked)).map(partial(ask, client, folder), asked * 2))
        if served not in STOCK:
            with pytest.raises(BadRequestError, match="merge_size"):
                ask(client, folder, asked[0], mm_processor_kwargs={"merge_size": 2})
    assert max(map(reference.error_of, asked * 2, replies)) < 1e-3


@pytest.mark.parametrize("setting", ["qwen pictures", "qwen frames", "idefics3 pictures", "smolvlm pictures"])
def test_a_sweeps_flags_give_the_answers_that_it_scored(setting, tmp_path):
    answerer, (item,), file, prompt, _ = case_of(setting, tmp_path)
    _, *command = shlex.split(usage_of(answerer, [item])["vllm"])
    media = {"type": f"{item.kind}_url", f"{item.kind}_url": {"url": f"file://{file}"}}
    messages = inline([{"role": "user", "content": [media, {"type": "text", "text": "What is this?"}]}])
    small = "--dtype=float32 --enforce-eager --max-model-len=1024 --max-num-seqs=1 --return-tokens-as-token-ids"
    with serving(BIN / "vllm", *command, *small.split()) as client:
        options = {"max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 20}
        reply = client.chat.completions.create(model=answerer.source.name, messages=messages, **options)
    expected = answerer.model(**answerer.preprocessing.model_inputs([prompt])).logits[0, -1:].log_softmax(-1)
    found = {top.token.partition(":")[2]: top.logprob for top in reply.choices[0].logprobs.content[0].top_logprobs}
    assert reply.usage.prompt_tokens == len(prompt.input_ids) and worst_error(expected, [found]) < 1e-3
