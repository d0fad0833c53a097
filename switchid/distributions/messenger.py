"""A base class for Pyro effect handlers that may be entered from several threads."""

from threading import get_ident
from types import TracebackType
from typing import Self

from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message

from switchid.core.global_state import pyro_lock


class ThreadSafeMessenger(Messenger):
    """Holds `pyro_lock` while it is active, and ignores the messages of other threads.

    Pyro has one handler stack per process. A plain `Messenger` would also intercept the
    `pyro.param` and `pyro.sample` statements of every other thread.
    """

    _thread_id: int | None = None

    def __enter__(self) -> Self:
        pyro_lock.acquire()
        try:
            self._thread_id = get_ident()
            return super().__enter__()
        except BaseException:
            pyro_lock.release()
            raise

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            super().__exit__(exc_type, exc_value, traceback)
        finally:
            pyro_lock.release()

    def _process_message(self, msg: Message) -> None:
        if get_ident() == self._thread_id:
            super()._process_message(msg)

    def _postprocess_message(self, msg: Message) -> None:
        if get_ident() == self._thread_id:
            super()._postprocess_message(msg)
