"""A real llama-server on a free port of this machine."""

import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx2
import torch


@contextmanager
def llama_server(file, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "-m", file, "--host", "127.0.0.1", "--port", port, "-t", torch.get_num_threads(), *flags]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(httpx2.TransportError):
                    if httpx2.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()
