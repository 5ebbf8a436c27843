"""A proxy on loopback that does to requests what bad networks and overloaded servers do.

    with Proxy(server) as proxy:
        proxy.inject(lose_answer, on="runs/create", times=1)
        with proxy.inject(status(503)):
            train(tracking_uri=proxy.url)

A fault is a function that takes an `Exchange`, and forwards or answers it, or does neither.
"""

import http.client
import json
import math
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

_CHUNK = 1 << 16


class Exchange(BaseHTTPRequestHandler):
    """One request. Unless it is answered, its connection is closed without a word."""

    bytes_per_second = math.inf

    @cached_property
    def body(self):
        left, parts = int(self.headers.get("Content-Length", 0)), []
        while left and (part := self.rfile.read(min(left, _CHUNK))):
            time.sleep(len(part) / self.bytes_per_second)
            parts.append(part)
            left -= len(part)
        if left:
            raise ConnectionError("The client has gone.")
        return b"".join(parts)

    def forward(self):
        """Have the server act on it, and return the server's status, body and content type."""
        headers = {k: v for k, v in self.headers.items() if k.lower() != "host"}
        with closing(http.client.HTTPConnection(self.server.upstream)) as connection:
            connection.request(self.command, self.path, self.body, headers)
            answer = connection.getresponse()
            return answer.status, answer.read(), answer.getheader("Content-Type", "text/plain")

    def answer(self, code, content=b"", kind="text/plain"):
        assert self.body is not None  # Closing with a request unread would reset the connection.
        self.send_response(code)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(content)

    def pass_on(self):
        self.answer(*self.forward())

    def await_lifting(self):
        """Block until the fault that has hit this request is lifted."""
        self.injection.lifted.wait()

    def do_GET(self):
        self.injection = self.server.admit(self)
        (self.injection.fault if self.injection else Exchange.pass_on)(self)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def log_message(self, *_):
        """Keep the access log out of the tests' output."""


def status(code, content="No."):
    """Answer with an HTTP status, and with `content` as text or, if a dict, as JSON."""
    if isinstance(content, dict):
        return lambda exchange: exchange.answer(
            code, json.dumps(content).encode(), "application/json"
        )
    return lambda exchange: exchange.answer(code, content.encode())


def slow(seconds):
    """Pass each request on after a delay."""

    def fault(exchange):
        time.sleep(seconds)
        exchange.pass_on()

    return fault


def throttle(bytes_per_second):
    """Take each request's body at the speed of a slow link."""

    def fault(exchange):
        exchange.bytes_per_second = bytes_per_second
        exchange.pass_on()

    return fault


def hang(exchange):
    """Accept the request, and never answer."""
    exchange.await_lifting()


def lose_answer(exchange):
    """Have the server act, and lose its answer."""
    exchange.forward()


def act_late(exchange):
    """Hold the request until the fault is lifted, then have the server act on it unheard."""
    assert exchange.body is not None
    exchange.await_lifting()
    exchange.forward()
    exchange.injection.acted.set()


def refuse_record(pattern):
    """Refuse, as MLflow refuses an invalid value, every request in which `pattern` matches."""
    refusal = status(400, {"error_code": "INVALID_PARAMETER_VALUE", "message": "Not allowed."})
    return lambda exchange: (refusal if pattern.search(exchange.body) else Exchange.pass_on)(
        exchange
    )


def require_login(authorization, denial=None):
    """Answer 401, or with `denial`, unless the Authorization header is this."""
    denial = denial or status(401, "You are not authenticated.")
    return lambda exchange: (
        Exchange.pass_on if exchange.headers["Authorization"] == authorization else denial
    )(exchange)


@dataclass
class Injection:
    """A fault in force, until `lift` is called or the `with` block on it ends.

    Attributes:
        hits: How many requests it has hit.
        acted: Set once the server has acted on a request that `act_late` held.
    """

    fault: Callable
    on: str
    times: float
    hits: int = 0
    lifted: threading.Event = field(default_factory=threading.Event)
    acted: threading.Event = field(default_factory=threading.Event)

    def lift(self):
        self.lifted.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.lift()


class Proxy:
    """Stands in front of the server at a loopback URL, until the `with` block ends.

    Attributes:
        url: What to give as the tracking URI.
        requests: The method and path of every request so far.
        logins: Every Authorization header so far.
    """

    def __init__(self, server):
        self.upstream = urlsplit(server).netloc
        self.requests, self.logins = [], set()
        self._injections, self._lock = [], threading.Lock()
        self._socket, self._stopping = self._bind(0), None
        self._port = self._socket.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"

    def inject(self, fault, *, on="", times=math.inf):
        """Apply `fault` to the next `times` requests whose method and path contain `on`.

        Where several faults apply to a request, the one that was injected first does.
        """
        with self._lock:
            self._injections = [each for each in self._injections if not each.lifted.is_set()]
            self._injections.append(injection := Injection(fault, on, times))
        return injection

    @contextmanager
    def refusing(self):
        """Refuse connections, as a server that is not running does."""
        self._stop()
        self._socket = self._bind(self._port)  # Bound, so that nothing else gets the port.
        try:
            yield
        finally:
            self._listen()

    def admit(self, exchange):
        """Note a request, and return the injection that hits it, if any."""
        line = f"{exchange.command} {exchange.path}"
        with self._lock:
            self.requests.append(line)
            self.logins.add(exchange.headers["Authorization"])
            for each in self._injections:
                if each.on in line and each.hits < each.times and not each.lifted.is_set():
                    each.hits += 1
                    return each
        return None

    def __enter__(self):
        self._listen()
        return self

    def __exit__(self, *_):
        for injection in self._injections:
            injection.lift()
        self._stop()

    def _bind(self, port):
        bound = socket.socket()
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.setsockopt(
            socket.SOL_SOCKET, socket.SO_RCVBUF, _CHUNK
        )  # Or it would hide a throttle.
        bound.bind(("127.0.0.1", port))
        return bound

    def _listen(self):
        self._socket.listen(128)
        self._acceptor = threading.Thread(target=self._accept, args=[self._socket], daemon=True)
        self._acceptor.start()

    def _stop(self):
        self._stopping = self._socket
        with suppress(OSError):  # Wakes the acceptor.
            socket.create_connection(("127.0.0.1", self._port)).close()
        self._acceptor.join()
        with suppress(OSError):  # A forked process may hold a copy, which would go on listening.
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _accept(self, listener):
        while (connection := listener.accept()[0]) and self._stopping is not listener:
            threading.Thread(target=self._serve, args=[connection], daemon=True).start()
        connection.close()

    def _serve(self, connection):
        with connection, suppress(OSError, http.client.HTTPException):
            try:
                Exchange(connection, ("127.0.0.1", 0), self)
            finally:
                connection.shutdown(socket.SHUT_RDWR)
