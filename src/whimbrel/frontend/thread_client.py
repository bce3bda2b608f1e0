"""Runs the engine loop on a thread of this process, for `LLM`."""

import ctypes
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

from whimbrel.checkpoint import Checkpoint
from whimbrel.core.errors import GenerationError, WhimbrelError, describe
from whimbrel.core.settings import EngineSettings
from whimbrel.executor.grammar_protocol import Vocabulary
from whimbrel.executor.loop import EngineLoop
from whimbrel.executor.messages import Add, Cancel, MakeChange, Ready, ShareAdapter
from whimbrel.executor.starting import AnyEngine, start_engine
from whimbrel.frontend import waiting
from whimbrel.frontend.client import EngineClient
from whimbrel.frontend.processor import InputProcessor

logger = logging.getLogger("whimbrel.engine")


class ThreadClient(EngineClient):
    """An engine client whose one thread loads, steps and closes the engine. Any thread may submit.

    CUDA's current device and stream, greenlets and a rank's cores all belong to a thread. Signal
    handlers run on the main thread, so they cannot leave the scheduler half updated either.
    """

    def __init__(self, model: str, settings: EngineSettings) -> None:
        super().__init__(model, settings)
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._engine: AnyEngine | None = None
        self._thread: threading.Thread | None = None  # a forked child has none until it needs one
        self._spawning = threading.RLock()  # which a signal handler may enter again

    def start(self, checkpoint: Checkpoint, processor: InputProcessor) -> None:
        self._processor = processor
        loaded: SimpleQueue[BaseException | None] = SimpleQueue()
        try:
            self._spawn(partial(self._load_and_serve, checkpoint, _current_gpu(), loaded))
            error = waiting.next_in(loaded)
        except BaseException:
            if thread := self._other_thread():
                _interrupt(thread)  # or Ctrl-C would have to wait for the rest of the weights
            raise
        if error:
            raise error
        _clients.add(self)

    def close(self) -> None:
        self.stop("this LLM has been closed")
        self._inbox.put(None)
        if thread := self._other_thread():
            waiting.join(thread)

    @contextmanager
    def paused(self) -> Iterator[AnyEngine]:
        """Hold the engine between two steps and yield it, once earlier commands are handled."""
        arrived, resume = threading.Event(), SimpleQueue[None]()

        def pause() -> None:
            arrived.set()
            resume.get()  # not an `Event`, whose lock a forked child could find taken

        try:
            if thread := self._other_thread():
                self._inbox.put(pause)
                while thread.is_alive() and not arrived.wait(waiting.ROUND_SECONDS):
                    pass
            engine = self._engine
            self.check()
            assert engine
            yield engine
        finally:
            resume.put(None)

    def _send(self, command: Add | Cancel | ShareAdapter | MakeChange) -> None:
        self._inbox.put(command)
        if not self._thread and isinstance(command, Add | MakeChange):
            with self._spawning:
                if not self._thread and self._engine:
                    self._spawn(partial(self._serve, self._engine))

    def _spawn(self, target: Callable[[], None]) -> None:
        # A daemon, since Python waits for other threads before it runs the exit hook that ends it.
        self._thread = threading.Thread(target=target, name="whimbrel-engine", daemon=True)
        self._thread.start()

    def _other_thread(self) -> threading.Thread | None:
        """The engine's thread, if it runs and is not the caller."""
        thread, caller = self._thread, threading.current_thread()
        return thread if thread and thread.is_alive() and thread is not caller else None

    def _load_and_serve(
        self, checkpoint: Checkpoint, gpu: int | None, loaded: SimpleQueue[BaseException | None]
    ) -> None:
        try:
            if gpu is not None:
                sys.modules["torch"].cuda.set_device(gpu)
            engine = start_engine(self.model, checkpoint, self.settings)
        except BaseException as error:
            loaded.put(error)
            return
        with closing(engine):
            self._engine = engine
            self._receive(Ready(engine.limits, engine.capacity, engine.load()))
            loaded.put(None)
            self._serve(engine)

    def _serve(self, engine: AnyEngine) -> None:
        with closing(EngineLoop(engine, self._vocabulary, self._inbox, self._receive)) as loop:
            try:
                loop.run()
            except WhimbrelError as error:
                self.stop(str(error))
            except BaseException as error:
                logger.exception("the engine failed")
                self.stop(f"the engine failed with {describe(error)}")
            self._engine = None

    def _vocabulary(self) -> Vocabulary:
        processor = self._processor
        return Vocabulary(processor.tokenizer_json(), self.limits.vocab_size, processor.end_tokens)

    def _adopt_in_child(self) -> None:
        """After a fork, keep the engine, and drop the parent's thread and requests."""
        inherited, self._inbox = self._inbox, SimpleQueue()
        self._thread, self._spawning = None, threading.RLock()
        self._changes.clear()
        while not inherited.empty():
            if isinstance(command := inherited.get(), Cancel):
                self._inbox.put(command)
        for handle in {handle for _, handle in self._open.values()}:
            handle.cancel(GenerationError("this request belongs to the parent process"))


def _current_gpu() -> int | None:
    """The GPU that the calling thread has chosen in PyTorch, which a new thread would not share."""
    torch = sys.modules.get("torch")
    return torch.cuda.current_device() if torch and torch.cuda.is_initialized() else None


def _interrupt(thread: threading.Thread) -> None:
    """Raise `KeyboardInterrupt` in `thread` when it next runs Python code."""
    ident, error = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(KeyboardInterrupt)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error)


# A fork copies an engine without its thread, so it must happen between two steps.
_clients: weakref.WeakSet[ThreadClient] = weakref.WeakSet()
_paused_by_thread: dict[int, ExitStack] = {}


def _before_fork() -> None:
    pauses = _paused_by_thread[threading.get_ident()] = ExitStack()
    for client in sorted(_clients, key=id):  # one order, in case two threads fork at once
        if not client.stopped:
            pauses.enter_context(client.paused())


def _after_fork_in_parent() -> None:
    _paused_by_thread.pop(threading.get_ident()).close()


def _after_fork_in_child() -> None:
    _paused_by_thread.clear()
    for client in _clients:
        client._adopt_in_child()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
