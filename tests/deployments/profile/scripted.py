"""An OpenAI-compatible server whose replies a test writes, and which keeps what it was sent."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SETTINGS = {"policy": "fixed", "fixed_depth": 7, "max_depth": 9, "added_link_delay_ms": 3.0}


def delta(content=None, finish_reason=None, **fields):
    return {"choices": [{"delta": {"content": content} | fields, "finish_reason": finish_reason}]}


def words(body):
    """As llama.cpp streams: a role alone, several tokens in a chunk, and the counts last."""
    usage = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 6}}
    return [delta(role="assistant"), delta("a b "), delta("c d e "), delta("f"), delta(finish_reason="length"), usage]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        replica = {"role": "target", "model": "m", "revision": self.server.revision, "peak_host_bytes": 2**30}
        replica["link"] = {"state": next(self.server.link_states, "up")}
        drafters = ["model", "ngram"] if replica["link"]["state"] == "up" else ["ngram"]
        status = {"settings": self.server.settings, "drafters": drafters, "pairs": [], "replicas": [replica]}
        self.send(200, json.dumps({"data": [{"id": "m"}]} if self.path == "/v1/models" else status))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/v1/speculation":
            self.server.settings = self.server.settings | body
            return self.send(200, "{}")
        if self.path == "/tokenize":
            text = body.get("prompt") or body["messages"][0]["content"]
            return self.send(200, json.dumps({"tokens": [0] * len(text.split())}))
        self.server.requests.append(body | {"live": self.server.settings, "key": self.headers["Authorization"]})
        reply = self.server.reply(body)
        if isinstance(reply, str):
            return self.send(400, json.dumps({"error": {"message": reply}}))
        self.send(200, "".join(f"data: {json.dumps(event, ensure_ascii=False)}\r\n\r\n" for event in reply))

    def send(self, status, text):
        with suppress(ConnectionError):  # the client may have given up
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def scripted(reply=words):
    """`reply(body)` gives the stream's events, or the message of a refusal."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.reply, server.requests, server.settings, server.revision = reply, [], SETTINGS, "r1"
        server.link_states = iter(())
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
