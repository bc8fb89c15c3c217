# The paper's first stage: the mergers alone, on LLaVA-558K. docs/training.md describes every key.
model: runs/model
data: data/stage1
out: runs/stage1

train: [mergers]
epochs: 1
batch_size: 128
lr: 1.0e-3
min_lr: 1.0e-5
warmup: 0.03
weight_decay: 0.01
max_length: 16384
caps: auto # the authors' resolution, unless you chose caps of your own. `model` is the cheaper one
video:
  max_frames: 64

dtype: auto # bfloat16, where the device has it
zero: 1
checkpoint_layers: auto
save_every: 1000
keep: 2
