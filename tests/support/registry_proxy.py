"""Stands before the real registry, as a service that limits requests or gives a key that may only read."""

import http.client
import json
import threading
import time
from collections import Counter
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class RegistryProxy(ThreadingHTTPServer):
    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = urlsplit(url)
        self.url = f"http://127.0.0.1:{self.server_port}{self.target.path}"
        self.per_second, self.by_second, self.limited = 10**6, Counter(), 0
        self.refusal_of_writes = None  # a status and an error code
        self.has_no_route = False
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        proxy, second = self.server, int(time.time())
        request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = urlsplit(self.path).path
        proxy.by_second[second] += 1
        if proxy.has_no_route:
            self._answer(404, b"404 page not found")
        elif proxy.by_second[second] > proxy.per_second:
            proxy.limited += 1
            self._refuse(429, 42901, "Too many requests")
        elif proxy.refusal_of_writes and request and path.endswith("/versions") and "/compatibility/" not in path:
            self._refuse(*proxy.refusal_of_writes, "Not allowed")
        else:
            with closing(http.client.HTTPConnection(proxy.target.netloc)) as connection:
                headers = {name: self.headers[name] for name in ("Content-Type", "Accept") if name in self.headers}
                connection.request(self.command, self.path, request, headers)
                response = connection.getresponse()
                self._answer(response.status, response.read())

    def do_POST(self):
        self.do_GET()

    def _refuse(self, status, code, message):
        self._answer(status, json.dumps({"error_code": code, "message": message}).encode())

    def _answer(self, status, body):
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", "1")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
