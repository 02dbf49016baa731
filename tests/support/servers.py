"""A real HTTP server on the loopback interface, for the rewards that ask one."""

import json
import threading
import time
from collections import namedtuple
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

Request = namedtuple("Request", "path body authorization time")
Reply = namedtuple("Reply", "status text headers", defaults=("", {}))
SILENCE, DRIP = "no answer at all", "an answer that keeps coming, a byte at a time"


@contextmanager
def serving(answer):
    """`answer` gets each request's JSON, and returns JSON, a `Reply`, `SILENCE` or `DRIP`. `requests` lists them."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(Request(self.path, body, self.headers["Authorization"], time.time()))
            reply = answer(body)
            if reply is SILENCE:
                closed.wait()
                return
            if not isinstance(reply, Reply):
                reply = Reply(200, reply if reply is DRIP else json.dumps(reply))
            self.send_response(reply.status)
            for name, value in reply.headers.items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(OSError):
                while reply.text is DRIP and not closed.wait(0.1):
                    self.wfile.write(b" ")
                self.wfile.write(reply.text.encode())

        def log_message(self, *_):
            pass

    closed = threading.Event()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.address = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            closed.set()
            server.shutdown()


def chat_reply(content, finish_reason="stop"):
    return {"choices": [{"message": {"role": "assistant", "content": content}, "finish_reason": finish_reason}]}
