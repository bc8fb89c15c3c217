"""Training in plain PyTorch: one padded batch a step through transformers' own forward, with the direct TTR."""

import math

import torch
import torch.nn.functional as F

from tests.helpers import encode
from vlm_merger.checkpoints.loading import ModelSource
from vlm_merger.checkpoints.lora import add_lora
from vlm_merger.data.plan import Plan
from vlm_merger.data.store import Store
from vlm_merger.model.ttr import TTR


def load_plain(model):
    source = ModelSource(str(model))
    vlm = source.load(torch.float32)
    for module in vlm.modules():
        if isinstance(module, TTR):
            module.kernel = "reference"
    return vlm, source.preprocessing


def predictions(vlm, samples, preprocessing):
    """The logits before each supervised token, and those tokens."""
    inputs = preprocessing.model_inputs(samples)
    width = inputs["input_ids"].shape[1]
    supervised = torch.stack([F.pad(sample.supervised, (width - len(sample.supervised), 0)) for sample in samples])
    logits = vlm(**inputs, use_cache=False).logits
    return logits[:, :-1][supervised[:, 1:]], inputs["input_ids"][supervised]


def mean_loss(vlm, samples, preprocessing):
    return F.cross_entropy(*predictions(vlm, samples, preprocessing))


def router_loss(vlm, samples, preprocessing):
    """transformers' own for each sample alone, weighted by its supervised tokens."""
    if not (weight := getattr(vlm.config.text_config, "router_aux_loss_coef", 0)):
        return 0
    counts = [sample.supervised.sum() for sample in samples]
    losses = [
        vlm(**preprocessing.model_inputs([s]), use_cache=False, output_router_logits=True).aux_loss for s in samples
    ]
    return weight * sum(count * loss for count, loss in zip(counts, losses, strict=True)) / sum(counts)


def log_probabilities(vlm, preprocessing, rows):
    samples = [encode(preprocessing.encoder(), row) for row in rows]
    return predictions(vlm, samples, preprocessing)[0].log_softmax(-1)


def step_loss(vlm, preprocessing, rows, teacher=None):
    """The teacher is a whole second model."""
    if not teacher:
        samples = [encode(preprocessing.encoder(), row) for row in rows]
        return mean_loss(vlm, samples, preprocessing) + router_loss(vlm, samples, preprocessing)
    with torch.no_grad():
        taught = log_probabilities(*load_plain(teacher), rows)
    return F.kl_div(log_probabilities(vlm, preprocessing, rows), taught, reduction="batchmean", log_target=True)


def train_plainly(config):
    """Each step's loss and gradient norm, and the final model."""
    vlm, preprocessing = load_plain(config.model)
    if config.lora:
        torch.manual_seed(config.seed)
        add_lora(vlm, config.lora.rank, config.lora.alpha)
    store, groups = Store(config.data), []
    for name, parameter in vlm.named_parameters():
        in_tower = "visual" in name or "vision_model" in name
        part = "mergers" if "merger" in name or "connector" in name else "vision" if in_tower else "llm"
        adapted = config.lora and part == "llm"
        if parameter.requires_grad_("lora_" in name if adapted else part in config.train).requires_grad:
            decay = 0 if "norm" in name or "bias" in name else config.weight_decay
            groups.append(
                {"params": [parameter], "weight_decay": decay, "peak": getattr(config.part_lr, part) or config.lr}
            )
    optimizer, plan, history = torch.optim.AdamW(groups, betas=(0.9, 0.95)), Plan(len(store), config.batch_size, 0), []
    for step in range(config.steps):
        cosine = (1 + math.cos(math.pi * max(0, step - 1) / (config.steps - 1))) / 2  # after one step of warm-up
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * (cosine + (1 - cosine) * config.min_lr / config.lr)
            group["params"][0].grad = torch.zeros_like(group["params"][0])  # ZeRO steps unused weights too
        sized = preprocessing.sized(preprocessing.sizes[step % len(preprocessing.sizes)])
        loss = step_loss(vlm, sized, [store[row] for row in plan.rows_of(step)], config.teacher)
        if loss.requires_grad:
            loss.backward()
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(vlm.parameters(), 1.0).item()))
        optimizer.step()
    return history, vlm
