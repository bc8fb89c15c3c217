# `vlm-merger demo`: TTR+conv in a pretrained model, at 36 of its 64 tokens. A picture is one tile.
model: {vision: HuggingFaceTB/SmolVLM-256M-Instruct, merger: ttr_conv, size: 5, inherit: true, max_pixels: 262144}
rows: {train: 72, held_out: 18} # pictures, which the demo draws
description_tokens: 40

# Each stage is the paper's config with these changes. Both learn from the stock model, so little is forgotten.
stage1: {batch_size: 4, lr: 1.0e-3, min_lr: 1.0e-4, attention: eager}
stage2: {batch_size: 4, lr: 3.0e-4, lora: {rank: 16, alpha: 32}, part_lr: {llm: 1.0e-4}, attention: eager}

# For the time that it announces: its arithmetic, and the seconds that no faster arithmetic would save.
teraflops: 48
seconds: 70
