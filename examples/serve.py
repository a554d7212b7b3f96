"""Serve a model over HTTP, with only the standard library around it.

GET /           the model's inputs and outputs
POST /predict   JSON with a nested list for each input, or one .npy array as application/x-npy
"""

import argparse
import contextlib
import io
import json
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import numpy as np

import dnnlpy as dn


class Service(ThreadingHTTPServer):
    """Each connection has a thread, and all of them share the model."""

    request_queue_size = 128

    def __init__(self, address: tuple[str, int], model: dn.Model, max_bytes: int) -> None:
        super().__init__(address, Handler)
        self.model = model
        self.max_bytes = max_bytes


class Handler(BaseHTTPRequestHandler):
    server: Service
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 30  # seconds, so that a silent client does not keep its thread

    def do_GET(self) -> None:
        if self.path != "/":
            return self.refuse(HTTPStatus.NOT_FOUND, "there are only GET / and POST /predict")
        model = self.server.model
        self.reply(
            HTTPStatus.OK, {"inputs": listed(model.inputs), "outputs": listed(model.outputs)}
        )

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if self.path != "/predict":
            return self.refuse(HTTPStatus.NOT_FOUND, "there are only GET / and POST /predict")
        if not (length.isdecimal() and len(length) < 20):
            return self.refuse(HTTPStatus.LENGTH_REQUIRED, "the request must state its length")
        if int(length) > (limit := self.server.max_bytes):
            return self.refuse(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the limit is {limit} bytes")
        body = self.rfile.read(int(length))
        try:
            outputs = predict(self.server.model, body, self.headers.get_content_type())
        except (ValueError, TypeError, ArithmeticError, MemoryError, RecursionError) as error:
            return self.refuse(HTTPStatus.BAD_REQUEST, str(error))
        self.reply(HTTPStatus.OK, outputs)

    def refuse(self, status: HTTPStatus, reason: str) -> None:
        self.close_connection = True  # the body may not have been read
        self.reply(status, {"error": reason})

    def reply(self, status: HTTPStatus, content: dict[str, Any]) -> None:
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)


def predict(model: dn.Model, body: bytes, content_type: str) -> dict[str, Any]:
    """The model checks the names, shapes and types, and converts lists to its inputs' types."""
    if content_type == "application/x-npy":
        results = model(np.lib.format.read_array(io.BytesIO(body), allow_pickle=False))
    elif isinstance(inputs := json.loads(body), dict):
        results = model(**inputs)
    else:
        raise ValueError("the body must be an object with a list for each input")
    results = results if isinstance(results, tuple) else (results,)
    return {name: np.asarray(y).tolist() for name, y in zip(model.outputs, results, strict=True)}


def listed(ports: dict[str, Any]) -> dict[str, Any]:
    return {name: {"shape": port.shape, "dtype": str(port.dtype)} for name, port in ports.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="an ONNX file, a .pt2 file or a saved model")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    parser.add_argument("--threads", type=int, default=1, help="workers for each request")
    parser.add_argument("--max-bytes", type=int, default=16 * 2**20, help="of a request's body")
    args = parser.parse_args()
    model = dn.load(args.model, threads=args.threads)
    with Service((args.host, args.port), model, args.max_bytes) as service:
        print(f"Serving on http://{args.host}:{service.server_port}", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            service.serve_forever()


if __name__ == "__main__":
    main()
