"""A web server that lends out a bounded pool of trajectory generators: python server.py [PORT] [CAPACITY]

POST /generators {"wobble": 0.1}   makes one and answers {"url": ...}, or 503 if the pool is full
GET URL?seed=N                     a trajectory from it
DELETE URL                         gives it back
GET /generators                    how many are held, the most ever held, and the trajectories that each has served
"""

import json
import math
import random
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

LENGTH = 64


class Pool(ThreadingHTTPServer):
    def __init__(self, port: int, capacity: int) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.capacity, self.most_held, self.lock = capacity, 0, threading.Lock()
        self.held: dict[str, float] = {}  # each generator's wobble, by its path
        self.served: dict[str, int] = {}


class Handler(BaseHTTPRequestHandler):
    server: Pool

    def do_POST(self) -> None:
        pool, asked = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with pool.lock:
            if len(pool.held) >= pool.capacity:
                return self.answer(503, {"error": "The pool is full."})
            path = f"/generators/{len(pool.served)}"
            pool.held[path], pool.served[path] = float(asked["wobble"]), 0
            pool.most_held = max(pool.most_held, len(pool.held))
        return self.answer(201, {"url": pool.url + path})

    def do_GET(self) -> None:
        pool, address = self.server, urlsplit(self.path)
        with pool.lock:
            if address.path == "/generators":
                return self.answer(200, {"held": len(pool.held), "most_held": pool.most_held, "served": pool.served})
            if address.path not in pool.held:
                return self.answer(404, {"error": "There is no such generator."})
            pool.served[address.path] += 1
            wobble = pool.held[address.path]
        generator = random.Random(parse_qs(address.query).get("seed", ["0"])[0])
        phase = generator.uniform(0, 2 * math.pi)
        return self.answer(200, [math.sin(phase + step / 8) + generator.gauss(0, wobble) for step in range(LENGTH)])

    def do_DELETE(self) -> None:
        with self.server.lock:
            was_held = self.server.held.pop(self.path, None) is not None
        self.answer(200 if was_held else 404, {})

    def answer(self, status: int, body: object) -> None:
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_: object) -> None:
        pass


if __name__ == "__main__":
    pool = Pool(int(sys.argv[1]) if sys.argv[1:] else 8642, int(sys.argv[2]) if sys.argv[2:] else 2)
    print(pool.url, flush=True)
    pool.serve_forever()
