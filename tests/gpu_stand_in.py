"""A stand-in for one H100 on a node with no network.

Inside `with pretend_gpu():` torch reports a GPU, and tensors that are sent there say that they are there. Their values
stay on the CPU. What CUDA would refuse raises, and so does any connection that Python opens. The block fails at its end
even if the error was caught. Child processes follow: tests/startup/sitecustomize.py switches the stand-in on where
PRETEND_GPU names a file, to which each refusal is added.

It runs no CUDA kernel, no NCCL and no DeepSpeed.
"""

import os
import socket
import sys
import tempfile
import traceback
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

VARIABLE = "PRETEND_GPU"
GPU, MEMORY, NAME = torch.device("cuda", 0), 80 * 2**30, "NVIDIA H100 80GB HBM3"
CUDA_ANSWERS = {
    "is_available": True,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "device_count": 1,
    "current_device": 0,
    "get_device_name": NAME,
    "get_device_capability": (9, 0),
    "get_device_properties": SimpleNamespace(
        name=NAME, total_memory=MEMORY, major=9, minor=0, memory_clock_rate=2_619_000, memory_bus_width=5120
    ),
    "mem_get_info": (MEMORY, MEMORY),
    "max_memory_allocated": 0,
    "set_device": None,
    "synchronize": None,
    "empty_cache": None,
}
PLACE_ON_GPU = {"device": GPU, "is_cuda": True, "is_cpu": False}
# These take tensors of both devices, and leave each where it is.
ACROSS_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as"}
ONLY_ON_CPU = {"numpy", "__array__", "pin_memory"}


def refuse(what):
    with open(os.environ[VARIABLE], "a") as file:
        file.write(f"{what}\n{''.join(traceback.format_stack(limit=12))}\n")
    raise RuntimeError(what)


def tensors_in(value):
    if isinstance(value, Tensor):
        return [] if value.is_meta else [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def place(result, on_gpu):
    """The mark is on the storage, so that views share it."""
    for tensor in tensors_in(result):
        tensor.untyped_storage().on_gpu = on_gpu
    return result


def is_gpu(device):
    return isinstance(device, int) or str(device).startswith("cuda")


class Devices(TorchFunctionMode):
    """Follows where each tensor would be."""

    in_backward = False

    def on_gpu(self, tensor):
        """A tensor without a mark was made outside torch's Python functions: from a file, or by autograd."""
        return not tensor.is_meta and getattr(tensor.untyped_storage(), "on_gpu", self.in_backward)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return self.attribute(func, args[0])
        if name in ACROSS_DEVICES or func in (torch.device, torch._C._nn._parse_to):
            return func(*args, **kwargs)
        if name in ("backward", "grad"):
            return self.differentiate(func, args, kwargs)
        if name in ("to", "type_as", "cuda", "cpu"):
            return self.move(name, args, kwargs)
        if kwargs.get("device") is not None:
            return self.create(func, args, kwargs)
        if name in ("__getitem__", "__setitem__"):
            on_gpu = self.on_gpu(args[0])
            if not on_gpu and any(index.ndim and self.on_gpu(index) for index in tensors_in(args[1])):
                refuse("Indices on the GPU cannot index a tensor on the CPU.")
            return place(func(*args, **kwargs), on_gpu)
        return self.compute(func, name, args, kwargs)

    def attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in PLACE_ON_GPU and self.on_gpu(tensor):
            return PLACE_ON_GPU[name]
        return place(getter(tensor), self.on_gpu(tensor)) if name == "grad" else getter(tensor)

    def differentiate(self, func, args, kwargs):
        """torch turns a mode off inside a call, but our own backward functions and recomputation need watching."""
        run_backward, on_gpu = torch.autograd._engine_run_backward, any(map(self.on_gpu, tensors_in(args)))

        def watched(*inputs, **options):
            with self, patch.object(self, "in_backward", on_gpu):
                return run_backward(*inputs, **options)

        with patch.object(torch.autograd, "_engine_run_backward", watched):
            return place(func(*args, **kwargs), on_gpu)

    def move(self, name, args, kwargs):
        tensor, *targets = args
        if name in ("cuda", "cpu"):
            device, dtype = name, None
        elif targets and isinstance(targets[0], Tensor):
            device, dtype = GPU if self.on_gpu(targets[0]) else targets[0].device, targets[0].dtype
        else:
            options = {key: value for key, value in kwargs.items() if key != "copy"}
            device, dtype, *_ = torch._C._nn._parse_to(*targets, **options)
        on_gpu = self.on_gpu(tensor) if device is None else is_gpu(device)
        copy = kwargs.get("copy", False) or on_gpu != self.on_gpu(tensor)
        layout = kwargs.get("memory_format", torch.preserve_format)
        return place(tensor.to("cpu" if on_gpu else device, dtype, copy=copy, memory_format=layout), on_gpu)

    def create(self, func, args, kwargs):
        on_gpu = is_gpu(kwargs["device"])
        if on_gpu and kwargs.get("generator"):
            refuse("A generator of the CPU cannot fill a tensor on the GPU.")
        result = func(*args, **kwargs | {"device": "cpu"} if on_gpu else kwargs)
        if args and result is args[0] and self.on_gpu(result) != on_gpu:  # as_tensor copies between devices
            result = result.clone()
        return place(result, on_gpu)

    def compute(self, func, name, args, kwargs):
        inputs = tensors_in([args, list(kwargs.values())])
        on_gpu = any(map(self.on_gpu, inputs))
        if on_gpu and name in ONLY_ON_CPU and not kwargs.get("force"):
            refuse(f"{name} needs a tensor on the CPU.")
        if on_gpu and kwargs.get("generator"):
            refuse("A generator of the CPU cannot fill a tensor on the GPU.")
        if on_gpu and any(x.ndim and x.numel() and not self.on_gpu(x) for x in inputs):  # scalars may be anywhere
            refuse(f"{name} got tensors on both the GPU and the CPU.")
        if on_gpu and name == "histc":  # only CUDA's takes integers
            return place(func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype), on_gpu)
        return place(func(*args, **kwargs), on_gpu)


def varlen_attention(q, k, v, starts, key_starts, longest, longest_key, *, scale, window_size):
    """What torch's kernel computes from [L,H,e], and what it requires."""
    if not (starts.is_cuda and starts.dtype == torch.int32 and q.dtype == k.dtype == v.dtype == torch.bfloat16):
        refuse("varlen_attn needs bfloat16, and int32 boundaries on the GPU.")
    results = []
    for start, end in pairwise(starts.tolist()):
        segment = (x[start:end].transpose(0, 1) for x in (q, k, v))
        results.append(F.scaled_dot_product_attention(*segment, is_causal=window_size[1] == 0, scale=scale))
    return torch.cat(results, dim=1).transpose(0, 1)


def without_network():
    """Loopback is refused too, since a proxy may listen there. The ranks' own sockets are not Python's."""
    connect, look_up = socket.socket.connect, socket.getaddrinfo

    def connect_locally(self, address):
        if self.family != socket.AF_UNIX:
            refuse(f"There is no network, and {address} was called.")
        connect(self, address)

    def look_up_locally(host, *args, **kwargs):
        if host not in (None, "127.0.0.1", "localhost", socket.gethostname()):
            refuse(f"There is no network, and {host} was looked up.")
        return look_up(host, *args, **kwargs)

    return [
        patch.object(socket.socket, "connect", connect_locally),
        patch.object(socket, "getaddrinfo", look_up_locally),
    ]


def forget_devices():
    """transformers asks only once whether there is a GPU."""
    for value in vars(sys.modules.get("transformers.utils.import_utils", os)).values():
        if hasattr(value, "cache_clear") and any(word in value.__name__ for word in ("cuda", "gpu", "tf32")):
            value.cache_clear()


@contextmanager
def switched_on():
    """In this process alone."""
    import torch._dynamo  # as it is imported, it would start the GPU that it was told of
    import torch.nn.attention.varlen

    start_group = dist.init_process_group
    patches = [
        *(patch.object(torch.cuda, name, lambda *_, said=said, **__: said) for name, said in CUDA_ANSWERS.items()),
        patch.object(torch.accelerator, "is_available", lambda: False),  # so that loaders pin no memory
        patch.object(dist, "init_process_group", lambda backend, **options: start_group("gloo", **options)),
        patch.object(torch.nn.attention.varlen, "varlen_attn", varlen_attention),
        # Recomputation compares devices, which it would see through the stand-in only the second time.
        patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda x: {"shape": x.shape}),
        *without_network(),
    ]
    with ExitStack() as held:
        forget_devices()
        held.callback(forget_devices)
        for change in [*patches, Devices()]:
            held.enter_context(change)
        yield


@contextmanager
def pretend_gpu():
    """In this process, and in those that it starts."""
    with tempfile.NamedTemporaryFile(suffix=".txt") as file:
        with patch.dict(os.environ, {VARIABLE: file.name}), switched_on():
            yield
        refused = Path(file.name).read_text()
        assert not refused, f"An offline GPU node would have refused this:\n{refused}"
