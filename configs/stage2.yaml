# The paper's second stage: mergers and LM, on image, multi-image and video instructions.
model: runs/stage1
data: data/stage2
out: runs/stage2

train: [mergers, llm]
epochs: 1
batch_size: 64
lr: 2.0e-5
min_lr: 0
warmup: 0.03
weight_decay: 0.02
max_length: 16384
caps: auto # the authors' resolution, unless you chose caps of your own. `model` is the cheaper one
video:
  max_frames: 64

dtype: auto # bfloat16, where the device has it
zero: 1
checkpoint_layers: auto
save_every: 1000
keep: 2
