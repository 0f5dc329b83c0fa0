"""A proxy that records what a coding agent sends: `recorder.py PORT LLMJOB_PORT FILE`.

It passes on only the requests to llmjob. Any other gets an error.
"""

import http.client
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

PORT, LLMJOB_PORT, FILE = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]


class Recorder(BaseHTTPRequestHandler):
    def handle_any(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        url = urlsplit(self.path)
        is_ours = (url.hostname, url.port) == ("127.0.0.1", LLMJOB_PORT) if url.scheme == "http" else False
        with open(FILE, "a") as file:
            path = url.path if is_ours else self.path
            file.write(json.dumps({"is_ours": is_ours, "path": path, "body": body.decode(errors="replace")}) + "\n")
        if not is_ours:
            return self.send_error(403)

        connection = http.client.HTTPConnection(url.netloc)
        connection.request(self.command, url.path, body, dict(self.headers))
        response = connection.getresponse()
        self.send_response(response.status)
        self.send_header("content-type", response.getheader("content-type", ""))
        self.end_headers()
        while chunk := response.read1():
            self.wfile.write(chunk)

    do_GET = do_HEAD = do_POST = do_CONNECT = handle_any

    def log_message(self, *_):
        pass


ThreadingHTTPServer(("127.0.0.1", PORT), Recorder).serve_forever()
