# One model for blocks of 2×2, 3×3 and 4×4: the paper's first stage, with the sizes taking turns. See docs/elastic.md.
# Then: train/stage2.sh model=runs/elastic out=runs/elastic-stage2
model:
  vision: Qwen/Qwen3-VL-4B-Instruct
  llm: Qwen/Qwen3-4B-Instruct-2507
  merger: ttr_conv
  sizes: [2, 3, 4]
  size: 3 # where a call names none
data: data/stage1
out: runs/elastic

train: [mergers]
batch_size: 128
lr: 1.0e-3
min_lr: 1.0e-5
weight_decay: 0.01
