"""Real vLLM servers on this machine, and a proxy that puts faults in front of one."""

import json
import os
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import requests

from alignlib.generation.settings import GeneratorSettings
from alignlib.generation.vllm.process import ServerProcess, serving_command
from support import tiny

PROGRAM = os.environ.get("VLLM_FOR_TESTS", str(tiny.SUPPORT.parents[1] / ".venv-vllm/bin/vllm"))
SHAPE = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 256}
# Longer than two blocks of a server's cache, and the same in every step, so that a stale prefix would be used.
LONG_PROMPTS = [{"prompt": f"{prompt} " * (70 // len(prompt))} for prompt in tiny.PROMPTS[:4]]
HANG_UP = "no answer, and a closed connection"


@contextmanager
def users_server(model, log):
    """Yields the URL of a server that takes whole weights, adapters and NCCL's transfer."""
    command = serving_command(GeneratorSettings(command=PROGRAM, sync="nccl"), model, "float32", 8, on_gpus=False)
    process = ServerProcess(command, [], log)
    process.start()
    try:
        while not is_up(process.url):
            assert process.is_running, log.read_text()[-3000:]
            time.sleep(0.5)
        yield process.url
    finally:
        process.stop()


def is_up(url):
    with suppress(requests.ConnectionError):
        return requests.get(f"{url}/health", timeout=10).ok
    return False


def servers_below(pid):
    """The processes of the vLLM servers that a process has started, guards included."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if "alignlib-vllm" in process.cmdline() and "alignlib-vllm" not in process.parent().cmdline():
                found += [process, *process.children(recursive=True)]
    return found


@contextmanager
def proxy(url, fault=lambda path, body: None):
    """Passes requests on to `url`, unless `fault` returns a status or `HANG_UP`. `seen` lists those passed on."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = json.loads(content) if content else None
            status, text = fault(self.path, body), b"{}"
            if status is HANG_UP:
                return
            if not status:
                server.seen.append((self.path, body))
                reply = requests.request(self.command, url + self.path, json=body, timeout=120)
                status, text = reply.status_code, reply.content
            with suppress(OSError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(text)

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
