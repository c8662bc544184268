"""Chat APIs on loopback: a real llama.cpp, and a scripted one for faults that it never shows."""

import json
import shutil
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from tests.s3 import free_ports

KEY = "sk-test-0123456789"
WORDS = ("red", "blue", "7")


def write_model(path, layers=1, weights=None):
    """A Llama whose layers do nothing, and which says one of WORDS and then ends.

    `weights` replace its own.
    """
    gguf = pytest.importorskip("gguf")
    # The tokenizer marks a space as U+2581.
    spaced = [f"\u2581{word}" for word in WORDS]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *spaced]
    width = 32
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(2048)
    writer.add_embedding_length(width)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(width)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * len(WORDS)])
    output, embedding = np.zeros((len(tokens), width), np.float32), np.ones((len(tokens), width))
    output[-len(WORDS) :], output[2], embedding[-len(WORDS) :] = 1, -1, -1
    tensors = {"token_embd": embedding.astype(np.float32), "output": output}
    tensors["output_norm"] = np.ones(width, np.float32)
    for layer in range(layers):
        for name in ("attn_norm", "ffn_norm"):
            tensors[f"blk.{layer}.{name}"] = np.ones(width, np.float32)
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            tensors[f"blk.{layer}.{name}"] = np.zeros((width, width), np.float32)
    for name, tensor in (tensors | (weights or {})).items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    with llama_server(tmp_path_factory.mktemp("llama")) as url:
        yield url


@contextmanager
def llama_server(folder, *arguments, **model):
    """The URL of a llama.cpp server that wants KEY. `model` goes to `write_model`."""
    program = shutil.which("llama-server")
    if program is None:
        pytest.skip("llama.cpp (`llama-server`) is not on PATH")
    write_model(folder / "tiny.gguf", **model)
    (port,) = free_ports(1)
    command = [program, "-m", folder / "tiny.gguf", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--offline", "--no-webui", "--chat-template", "chatml", "-t", "1", "-np", "2"]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen([*command, *arguments, "--api-key", KEY], stdout=log, stderr=log)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        for _ in range(600):
            assert server.poll() is None, (folder / "log").read_text()
            try:
                direct.open(f"http://127.0.0.1:{port}/health").close()
                break
            except OSError:
                time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
        server.wait()


def completion(text, finish="stop", **message):
    choice = {"finish_reason": finish, "message": {"role": "assistant", "content": text, **message}}
    return 200, {"model": "scripted", "choices": [choice], "usage": {"total_tokens": 5}}


def failure(status, message, code=None, **more):
    return status, {"error": {"message": message, "code": code, **more}}


def said_last(body):
    return body["messages"][-1]["content"]


class Scripted(ThreadingHTTPServer):
    """Answers each request with `script(body, how many came before)`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = lambda body, number: completion("red")
        self.requests, self.headers, self.lock = [], [], threading.Lock()
        self.busy = self.most_busy = 0

    def handle_error(self, request, client_address):
        """A client that has timed out is gone by the time its answer is sent."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            number = len(server.requests)
            server.requests.append(body)
            server.headers.append(str(self.headers))
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
        status, answer, *headers = server.script(body, number)
        with server.lock:
            server.busy -= 1
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header(*headers or ("retry-after-ms", "1"))
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def do_GET(self):
        self.server.headers.append(str(self.headers))
        self.send_error(404)

    def log_message(self, *arguments):
        pass


@contextmanager
def scripted_server():
    with Scripted() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def scripted():
    with scripted_server() as server:
        yield server
