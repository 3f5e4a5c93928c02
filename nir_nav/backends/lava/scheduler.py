"""A message infrastructure for Lava whose actors are coroutines in one process.

An actor runs until it blocks on a channel, and then yields to one whose message has arrived. The
runtime, the process models and their messages are unchanged. Lava's interfaces fix the names
`start`, `stop`, `join`, `probe`, `send`, `recv`, `peek`, `build_actor` and `channel_class`.
"""

from collections import deque
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np
from greenlet import getcurrent, greenlet
from lava.magma.compiler.channels.pypychannel import CspRecvPort, CspSendPort

from nir_nav.arrays import Array
from nir_nav.errors import BackendError

_get_port = itemgetter(0)


class CooperativeScheduler:
    """The caller that starts the runtime is scheduled as an actor too."""

    def __init__(self) -> None:
        self.runnable: deque[greenlet] = deque()
        self.blocked: set[greenlet] = set()

    def wait_for_message(self, *ports: "_Port") -> None:
        """Run the other actors until a message is sent to one of `ports`."""
        actor = getcurrent()
        for port in ports:
            port.channel.listener = actor
        self.blocked.add(actor)
        if not self.runnable:
            raise BackendError("Lava's processes are deadlocked; use --backend native")
        self.runnable.popleft().switch()

    def select_port(self, *choices: tuple["_Port", Callable[[], Any]]) -> Any:
        """Return the result of the action of the first port that is ready."""
        while True:
            for port, action in choices:
                if port.probe():
                    return action()
            self.wait_for_message(*map(_get_port, choices))

    def build_actor(self, target_fn: Callable[..., None], builder: Any, errors: Any) -> None:
        """The new actor runs at once, because the runtime waits for it to report to `errors`."""

        def run_actor() -> None:
            target_fn(builder=builder, exception_q=errors)
            self.wait_for_message()

        self.runnable.append(getcurrent())
        greenlet(run_actor).switch()

    def channel_class(self, channel_type: Any) -> type:
        return _Channel

    def start(self) -> None:
        """There is nothing to allocate or to free."""

    stop = start


class _Channel:
    def __init__(
        self, scheduler: CooperativeScheduler, src_name: str, dst_name: str, shape: Any,
        dtype: Any, size: int, *_: Any,
    ) -> None:  # fmt: skip
        self.scheduler = scheduler
        self.messages: deque[Array] = deque()
        self.listener: greenlet | None = None
        self.src_port = _SendPort(self, src_name, shape, dtype, size)
        self.dst_port = _ReceivePort(self, dst_name, shape, dtype, size)


class _Port:
    def __init__(self, channel: _Channel, name: str, shape: Any, dtype: Any, size: int) -> None:
        self.channel = channel
        self.messages = channel.messages
        self.scheduler = channel.scheduler
        # Lava's port properties read these.
        self._name = name
        self._shape = shape
        self._dtype = dtype
        self._size = size

    def probe(self) -> bool:
        raise NotImplementedError

    def start(self) -> None:
        """There is nothing to allocate or to free."""

    join = start


class _SendPort(_Port, CspSendPort):
    def probe(self) -> bool:
        return True  # the queue needs no bound, because no actor passes the step's barrier

    def send(self, data: Array) -> None:
        if not isinstance(data, np.ndarray) or data.shape != self._shape:
            raise TypeError(f"a channel of shape {self._shape} received {data!r}")
        self.messages.append(data.astype(self._dtype))
        listener = self.channel.listener
        if listener in self.scheduler.blocked:
            self.scheduler.blocked.remove(listener)
            self.scheduler.runnable.append(listener)
            self.channel.listener = None


class _ReceivePort(_Port, CspRecvPort):
    def probe(self) -> bool:
        return bool(self.messages)

    def peek(self) -> Array:
        self.messages.appendleft(self.recv())
        return self.messages[0].copy()

    def recv(self) -> Array:
        while not self.messages:
            self.scheduler.wait_for_message(self)
        return self.messages.popleft()
