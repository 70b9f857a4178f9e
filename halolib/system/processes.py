"""Start child processes and threads, and read this process's rank from `torchrun`'s variables."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from halolib.errors import HaloError

T = TypeVar("T")
Process = subprocess.Popen[bytes]
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


class RankInfo(NamedTuple):
    """A process's place among the ranks of one model."""

    rank: int
    ranks: int
    local_rank: int  # on its own host
    local_ranks: int

    def environment(self) -> dict[str, str]:
        return dict(zip(_RANK_VARIABLES, map(str, self), strict=True))


def launched_rank(ranks: int) -> RankInfo | None:
    """This process's rank, if the model has several and a launcher has started them."""
    if ranks == 1 or not all(os.environ.get(name, "").isdecimal() for name in _RANK_VARIABLES):
        return None
    info = RankInfo(*(int(os.environ[name]) for name in _RANK_VARIABLES))
    if info.ranks != ranks:
        raise HaloError(
            f"tensor_parallel is {ranks}, but torchrun's WORLD_SIZE is {info.ranks}; "
            "make --nnodes times --nproc-per-node equal to it"
        )
    return info


def child_environment() -> dict[str, str]:
    """This environment plus our import path, so a child finds a checkout and a recipe's modules."""
    path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return {**os.environ, "PYTHONPATH": path}


def spawn(*arguments: str, env: Mapping[str, str] = {}, **options: Any) -> Process:
    """Start `python ARGUMENTS`, with a pipe as its standard input for `exit_with_the_parent`.

    `env` adds variables, and `options` go to `Popen`. multiprocessing is no substitute: it would
    run the user's script again.
    """
    command, environment = [sys.executable, "-P", *arguments], {**child_environment(), **env}
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, **options)


def spawn_connected(*arguments: str, **options: Any) -> tuple[Process, socket.socket]:
    """`spawn` with a socket pair; the child's last argument is the descriptor of its end.

    The child gets its own session, so Ctrl-C reaches only the parent, which then stops it in order.
    """
    ours, theirs = socket.socketpair()
    with theirs:
        fd = theirs.fileno()
        return spawn(*arguments, str(fd), pass_fds=[fd], start_new_session=True, **options), ours


def in_daemon_thread(name: str, work: Callable[[], T]) -> Future[T]:
    """Run `work` on a daemon thread. A thread pool's would keep the process from exiting."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return result


def exit_with_the_parent(first: Callable[[], object] = lambda: None) -> None:
    """Exit as soon as standard input closes, which it does however the parent ends.

    `first` is called before that, in another thread.
    """

    def watch() -> None:
        while os.read(sys.stdin.fileno(), 4096):
            pass
        first()
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
