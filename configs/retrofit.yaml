# New mergers for stock Qwen3-VL, which learn its own answer distribution on one GPU. See docs/retrofit.md.
model:
  vision: Qwen/Qwen3-VL-4B-Instruct
  merger: ttr_multi # its projector has the stock mergers' shape
  size: 3
teacher: Qwen/Qwen3-VL-4B-Instruct
data: data/retrofit
out: runs/retrofit

train: [mergers] # with LoRA: train=mergers,llm lora.rank=64 part_lr.llm=1e-4
batch_size: 64
lr: 1.0e-3
min_lr: 1.0e-5
weight_decay: 0.01
