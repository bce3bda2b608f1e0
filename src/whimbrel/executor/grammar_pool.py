"""Compiles grammars on threads beside the engine loop, so that running requests do not wait."""

import threading
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue
from typing import TYPE_CHECKING, NamedTuple

from whimbrel.core.request import Request
from whimbrel.executor.messages import Add

if TYPE_CHECKING:
    from whimbrel.engine.grammars import CompiledGrammar, GrammarCompiler

_THREADS = 2
_STACK_BYTES = 2**28  # the compiler recurses through a grammar; untouched stack costs nothing
_EXIT_SECONDS = 10  # for a compilation that is under way, which cannot be interrupted


class Compiled(NamedTuple):
    requests: list[Request]
    result: "list[CompiledGrammar] | Exception"  # a constraint for each request


class GrammarPool:
    """Threads that compile grammars for `on_compiled`. They start with the first grammar.

    `ThreadPoolExecutor` would refuse work once the main thread ends, when others may still use it.
    """

    def __init__(
        self,
        make_compiler: "Callable[[], GrammarCompiler]",
        on_compiled: Callable[[Compiled], None],
    ) -> None:
        self._compiler, self._compiler_lock = cache(make_compiler), threading.Lock()
        self._on_compiled = on_compiled
        self._queue: SimpleQueue[Add | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._wanted: set[int] = set()  # request ids

    def submit(self, add: Add) -> None:
        while len(self._threads) < _THREADS:
            thread = threading.Thread(target=self._work, name="whimbrel-grammar", daemon=True)
            usual_size = threading.stack_size(_STACK_BYTES)
            try:
                thread.start()
            finally:
                threading.stack_size(usual_size)
            self._threads.append(thread)
        self._wanted.update(request.id for request in add.requests)
        self._queue.put(add)

    def cancel(self, request_id: int) -> None:
        self._wanted.discard(request_id)

    def claim(self, requests: list[Request]) -> bool:
        """Stop tracking compiled requests, and return whether they are still wanted."""
        request_ids = [request.id for request in requests]
        is_wanted = self._wanted.issuperset(request_ids)
        self._wanted.difference_update(request_ids)
        return is_wanted

    def close(self) -> None:
        self._wanted.clear()
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join(_EXIT_SECONDS)

    def _work(self) -> None:
        for add in iter(self._queue.get, None):
            if add and add.grammar and add.requests[0].id in self._wanted:
                try:
                    with self._compiler_lock:
                        compiler = self._compiler()
                    constraints = compiler.compile(add.grammar, len(add.requests))
                    self._on_compiled(Compiled(add.requests, constraints))
                except Exception as error:
                    self._on_compiled(Compiled(add.requests, error))
