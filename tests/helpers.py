"""Small files and shortcuts that the tests share."""

import io
import json
import os
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw
from typer.testing import CliRunner

from tests.startup import fork_server
from vlm_merger.cli.main import app
from vlm_merger.data.media import Reader
from vlm_merger.data.mixture import mixture_of
from vlm_merger.data.prepare import Options, prepare
from vlm_merger.data.store import Store

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT.parent / "shared" / "samples"
OLDEST = Path(sys.prefix) / "oldest-transformers"  # `make test` installs it
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the real sample files are not here")
os.environ["PYTHONPATH"] = STARTUP = str(ROOT / "tests/startup")
# A process with this environment is never a fork: see startup/fork_server.py.
ENVIRONMENT = os.environ | {"PYTHON": sys.executable, "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}


def cli(*arguments):
    """Runs a command in this process, and returns what it printed."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def run(*command, check=True, timeout=600, cwd=None, fresh=False, **variables):
    """Python starts as a fork that has imported the libraries. A test of imports, start-up or exit needs `fresh`."""
    environment = ENVIRONMENT | {key: str(value) for key, value in variables.items()}
    environment[fork_server.VARIABLE] = "" if fresh else os.environ.get(fork_server.VARIABLE, "")
    environment["PYTHONPATH"] = f"{variables.get('PYTHONPATH', '')}:{STARTUP}".lstrip(":")
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=timeout, env=environment, cwd=cwd
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def run_on_two_ranks(folder, config, plans, copies):
    """`plans` are overrides by name. A run that `copies` names starts from that checkpoint."""
    runs = [{"settings": settings, "copy": copies.get(name)} for name, settings in plans.items()]
    (folder / "runs.json").write_text(json.dumps(runs, default=str))
    loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    script = ROOT / "tests/training/many_runs.py", config, folder / "runs.json"
    run(
        sys.executable, "-m", "torch.distributed.run", *loopback, "--nproc-per-node=2", *script, CUDA_VISIBLE_DEVICES=""
    )


def noise(width=96, height=64, seed=0):
    coarse = np.random.RandomState(seed).randint(0, 256, (8, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def page(left=10):
    """Mostly paper, with a rule and a spot of noise."""
    picture = Image.new("RGB", (320, 192), "white")
    ImageDraw.Draw(picture).line((0, 150, 320, 150), "navy", 2)
    picture.paste(noise(40, 40), (left, 20))
    return picture


def picture_bytes(width=96, height=64, seed=0, kind="PNG"):
    noise(width, height, seed).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def numbered_frame(number, width, height):
    """Its number stands in binary, as eight black or white bars, which survive any codec."""
    bars = np.array([255 * (number >> bit & 1) for bit in range(8)], dtype=np.uint8).repeat(width // 8)
    return np.broadcast_to(bars[None, :, None], (height, width, 3)).copy()


def frame_number(frame):
    return sum(int(bar.mean() > 127) << bit for bit, bar in enumerate(np.array_split(frame, 8, axis=1)))


def write_clip(path, frames=20, fps=10, width=128, height=64, codec="libx264", options=None, milliseconds=None):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=fps, options=options or {})
        stream.width, stream.height = width, height
        if milliseconds:
            stream.codec_context.time_base = Fraction(1, 1000)
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(numbered_frame(number, width, height))
            if milliseconds:
                frame.pts, frame.time_base = milliseconds[number], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    if codec == "libsvtav1" and sys.platform == "linux":
        # Run as root, it leaves this process at real-time priority, where a child's busy wait can stall the machine.
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return path


def chat(*texts, **media):
    """A row in ms-swift's layout, whose turns alternate from the user's."""
    return {
        "messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)],
        **media,
    }


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(rows, indent=1) if path.suffix == ".json" else "".join(json.dumps(row) + "\n" for row in rows)
    path.write_text(text)
    return path


def prepared(source, out, **options):
    """The report and the training rows."""
    report = prepare(*mixture_of([str(source)]), out, Options(**{"workers": 1, "min_kept": 0} | options))
    return report, list(Store(out))


def encode(encoder, row, max_length=None, prompt=False):
    return encoder.encode(encoder.layout(row.sample, max_length), Reader(row.roots), prompt)


def metrics(out, *keys):
    lines = [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()]
    return [tuple(line[key] for key in keys) for line in lines] if keys else lines
