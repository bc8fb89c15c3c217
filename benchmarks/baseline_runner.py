"""One epoch of a rival trainer. It imports nothing of ours, so that it also runs in ms-swift's environment.

Usage: baseline_runner.py (trainer | swift) MODEL ROWS STAGE MICRO_BATCH BATCH OUT
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from qwen_vl_utils import process_vision_info

rival, model_folder, rows_file, stage, micro_batch, batch, out = sys.argv[1:]
seen = {"tokens": 0, "seconds": 0.0}
training_step, train = transformers.Trainer.training_step, transformers.Trainer.train


def counting_step(trainer: Any, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
    mask = inputs.get("attention_mask")
    seen["tokens"] += inputs["input_ids"].numel() if mask is None else int(mask.sum())
    return training_step(trainer, model, inputs, *arguments, **options)


def timed_train(*arguments: Any, **options: Any) -> Any:
    began = time.perf_counter()
    result = train(*arguments, **options)
    Path(out, "result.json").write_text(json.dumps(seen | {"seconds": time.perf_counter() - began}))
    return result


transformers.Trainer.training_step, transformers.Trainer.train = counting_step, timed_train
# Neither rival recomputes activations, and nor do we in this comparison.
SHARED = {
    "output_dir": out, "num_train_epochs": 1, "per_device_train_batch_size": int(micro_batch), "use_cpu": True,
    "gradient_accumulation_steps": int(batch) // int(micro_batch), "save_strategy": "no", "report_to": "none",
    "dataloader_num_workers": 0, "optim": "adamw_torch_fused",
}  # fmt: skip


def run_trainer() -> None:
    processor = transformers.AutoProcessor.from_pretrained(model_folder, padding_side="right")
    model = transformers.Qwen3VLForConditionalGeneration.from_pretrained(model_folder, dtype=torch.float32)
    model.config.text_config.use_cache = False
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("merger" in name or (stage == "stage2" and "visual" not in name))

    def collate(rows: list[dict[str, Any]]) -> Any:
        chats = []
        for row in rows:
            parts = [
                {"type": kind, kind: file, "min_pixels": 1024}
                for kind in ("image", "video")
                for file in row.get(f"{kind}s", [])
            ]
            question, answer = row["messages"]
            chats.append(
                [
                    {
                        "role": "user",
                        "content": [*parts, {"type": "text", "text": question["content"].rpartition(">")[2]}],
                    },
                    answer,
                ]
            )
        images, videos, options = process_vision_info(chats, True, True, image_patch_size=16)
        frames, metadata = map(list, zip(*videos, strict=True)) if videos else (None, None)
        inputs = processor(
            text=processor.apply_chat_template(chats), images=images, videos=frames, video_metadata=metadata,
            do_resize=False, padding=True, return_tensors="pt", **options,
        )  # fmt: skip
        inputs["labels"] = torch.full_like(inputs["input_ids"], -100)
        for number, (row, length) in enumerate(zip(rows, inputs["attention_mask"].sum(1).tolist(), strict=True)):
            answer = slice(length - 2 - len(processor.tokenizer.encode(row["messages"][1]["content"])), length - 1)
            inputs["labels"][number, answer] = inputs["input_ids"][number, answer]
        return inputs

    rows = [json.loads(line) for line in Path(rows_file).read_text().splitlines()]
    arguments = transformers.TrainingArguments(remove_unused_columns=False, **SHARED)
    transformers.Trainer(model, arguments, collate, rows).train()


def run_swift() -> None:
    from swift.pipelines import sft_main
    from swift.template.templates.qwen import Qwen2VLTemplate

    # It assumes Qwen's ids, which our small vocabulary does not reach.
    config = json.loads(Path(model_folder, "config.json").read_text())
    Qwen2VLTemplate.image_token_id, Qwen2VLTemplate.video_token_id = config["image_token_id"], config["video_token_id"]
    settings = SHARED | {
        "model": model_folder, "dataset": rows_file, "model_type": "qwen3_vl", "template": "qwen3_vl",
        "tuner_type": "full", "strict": True,
        "freeze_vit": True, "freeze_aligner": False, "freeze_llm": stage == "stage1", "torch_dtype": "float32",
        "bf16": False, "fp16": False, "attn_impl": "sdpa", "use_hf": True, "check_model": False, "max_length": 16384,
        "gradient_checkpointing": False, "vit_gradient_checkpointing": False, "use_logits_to_keep": True,
    }  # fmt: skip
    sft_main([text for key, value in settings.items() for text in (f"--{key}", str(value))])


{"trainer": run_trainer, "swift": run_swift}[rival]()
