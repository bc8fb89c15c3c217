"""Run by vLLM's own Python: answers the conversations with each export, and writes the results beside the cases."""

import json
import multiprocessing
import sys
import traceback
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.model_executor.models import qwen3_vl  # noqa: F401 (once, for all the forks)
from vllm.plugins import load_general_plugins

# A prompt takes several chunks, and the second round finds the first one's prefixes in the cache.
ENGINE = {
    "enforce_eager": True, "max_model_len": 1024, "max_num_seqs": 4,
    "enable_chunked_prefill": True, "max_num_batched_tokens": 48, "enable_prefix_caching": True, "block_size": 32,
    "limit_mm_per_prompt": {"image": 3, "video": 2}, "interleave_mm_strings": True, "allowed_local_media_path": "/",
}  # fmt: skip


def answer(case, out):
    try:
        llm = LLM(case["folder"], **ENGINE | case["engine"])
        sampling = SamplingParams(temperature=0, max_tokens=3, logprobs=20, ignore_eos=True)
        found = [
            {
                "prompt": request.prompt_token_ids,
                "cached": request.num_cached_tokens,
                "tokens": list(request.outputs[0].token_ids),
                "logprobs": [{n: top.logprob for n, top in step.items()} for step in request.outputs[0].logprobs],
            }
            for _ in range(2)
            for request in llm.chat(case["conversations"], sampling, chat_template_kwargs={"enable_thinking": False})
        ]
    except Exception:
        found = traceback.format_exc()
    out.write_text(json.dumps(found))


if __name__ == "__main__":
    load_general_plugins()
    for name, case in json.loads((file := Path(sys.argv[1])).read_text()).items():
        process = multiprocessing.get_context("fork").Process(
            target=answer, args=(case, file.with_name(f"{name}.json"))
        )
        process.start()
        process.join()
