"""`vllm serve` on loopback, from the environment that the variable VLLM names."""

import json
import math
import os
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import Request, urlopen

import psutil
from openai import APIConnectionError, OpenAI

BIN = Path(os.environ.get("VLLM", "")) / "bin"
LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


@contextmanager
def serving(*command: object, **variables: str) -> Iterator[OpenAI]:
    """A client of the server that `command` starts. An error comes with the server's output."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=1800)
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log:
        server = psutil.Popen(arguments, env=os.environ | LOOPBACK | variables, stdout=log, stderr=subprocess.STDOUT)
        try:
            while not answers(client):
                if server.poll() is not None:
                    raise RuntimeError("The server stopped.")
                time.sleep(1)
            yield client
        except Exception as error:
            log.seek(0)
            error.add_note(log.read()[-20_000:])
            raise
        finally:
            started = [*server.children(recursive=True), server] if server.poll() is None else []
            for process in started:
                process.kill()
            psutil.wait_procs(started)


def answers(client: OpenAI) -> bool:
    try:
        client.models.list()
    except APIConnectionError:
        return False
    return True


def fetch(client: OpenAI, path: str, body: dict[str, str] | None = None) -> str:
    """From outside the OpenAI API."""
    url, data = str(client.base_url).replace("v1/", path), body and json.dumps(body).encode()
    with urlopen(Request(url, data, {"Content-Type": "application/json"})) as response:
        return response.read().decode()


def requests_in_cache(client: OpenAI, tokens: int) -> int:
    """How many of that length the KV cache holds, each in whole blocks."""
    cache = dict(re.findall(r'\b(block_size|num_gpu_blocks)="(\d+)"', fetch(client, "metrics")))
    return int(cache["num_gpu_blocks"]) // math.ceil(tokens / int(cache["block_size"]))
