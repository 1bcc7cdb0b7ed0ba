"""Keeps onnxruntime's threads on the cores that the process may use, and away from a forked child."""

import ctypes
import os
import weakref
from collections.abc import Callable
from typing import Any

import onnxruntime as ort

_sessions: weakref.WeakSet[ort.InferenceSession] = weakref.WeakSet()


def usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def default_threads() -> int:
    """With 0, onnxruntime pins a thread to each physical core of the machine, even outside the CPU mask."""
    usable = len(usable_cores())
    return 0 if usable == os.cpu_count() else usable


def new_session(*arguments: Any, **keywords: Any) -> ort.InferenceSession:
    """An `InferenceSession` that does not hang a forked child."""
    session = ort.InferenceSession(*arguments, **keywords)
    _sessions.add(session)
    return session


def after_fork(action: Callable[[], None]) -> None:
    """Call this in each forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def _never_close_sessions() -> None:
    """Closing a session waits for its threads, which a child does not have."""
    for session in _sessions:
        # Python drops any ordinary reference when it exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


after_fork(_never_close_sessions)
