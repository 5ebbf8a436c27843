"""Keeping the work of packaging from showing in the training process, and the reverse."""

import logging
import random
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

import numpy as np
import torch

_ONE_AT_A_TIME = threading.Lock()  # torch.export keeps its state in globals.


@contextmanager
def isolated() -> Iterator[None]:
    """Work silently and on the CPU, outside the caller's modes, and keep the random state."""
    with _ONE_AT_A_TIME, ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(_silence())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def _silence() -> Iterator[None]:
    """Drop this thread's output. Users would otherwise see a failed export's graph and logs."""
    thread = threading.get_ident()

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}
    with ExitStack() as stack:
        for handler in handlers:
            handler.addFilter(from_elsewhere)
            stack.callback(handler.removeFilter, from_elsewhere)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for redirect, stream in ((redirect_stdout, sys.stdout), (redirect_stderr, sys.stderr)):
            muted: Any = _MutedStream(stream)
            stack.callback(muted.release)
            stack.enter_context(redirect(muted))
        yield


class _MutedStream:
    """A stream that drops what this thread writes, while other threads train and print on."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._thread: int | None = threading.get_ident()

    def write(self, text: str) -> int:
        if threading.get_ident() == self._thread:
            return len(text)
        return self._stream.write(text)

    def release(self) -> None:
        """Pass everything on from now, since a new log handler may have kept this stream."""
        self._thread = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
