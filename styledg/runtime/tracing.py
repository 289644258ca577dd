"""Which code made a result, so that an edit of that code makes the result stale, and no other edit does.

A job, or a cache that is being filled, works inside `recording`, and saves `record()` with its result. Work that is
found in a cache is added by `include`. Later, `edits` compares the record with the source as it then is.
"""

import atexit
import inspect
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from types import CodeType, FrameType
from typing import Any

from styledg.runtime import definitions
from styledg.runtime.definitions import may_be_edited

Code = Mapping[str, str]  # the digest of each definition, by its name
Trace = set[tuple[str, Any]]  # holds a function's file and line, or a definition's name and digest

_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


def _note(code: CodeType) -> None:
    trace = _trace.get()
    if trace is not None and code.co_flags & inspect.CO_OPTIMIZED:  # The body of a module or a class is no call.
        trace.add((code.co_filename, code.co_firstlineno))


if sys.version_info >= (3, 12):

    def _on_start(code: CodeType, offset: int) -> Any:
        return _note(code) if may_be_edited(code.co_filename) else sys.monitoring.DISABLE

    @cache
    def _monitor() -> None:
        tool = next(tool for tool in (4, 3, 5) if sys.monitoring.get_tool(tool) is None)
        sys.monitoring.use_tool_id(tool, "styledg")
        sys.monitoring.register_callback(tool, sys.monitoring.events.PY_START, _on_start)
        sys.monitoring.set_events(tool, sys.monitoring.events.PY_START)
        atexit.register(sys.monitoring.set_events, tool, 0)  # This module is gone before the last functions run.

    @contextmanager
    def _watching() -> Iterator[None]:
        _monitor()
        yield

else:

    def _on_event(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and may_be_edited(frame.f_code.co_filename):
            _note(frame.f_code)

    @contextmanager
    def _watching() -> Iterator[None]:
        """This takes the place of a profiler, which leaves a debugger its own. Under a profiler it takes that one."""
        is_profiled = sys.getprofile() not in (None, _on_event)
        before: Any = sys.gettrace() if is_profiled else sys.getprofile()
        watch: Any = sys.settrace if is_profiled else sys.setprofile
        watch(_on_event)
        try:
            yield
        finally:
            watch(before)


@contextmanager
def recording(trace: Trace | None = None) -> Iterator[Trace]:
    """Note the functions that this thread runs. A recording around this one does not get them."""
    trace = set() if trace is None else trace
    token = _trace.set(trace)
    try:
        with _watching():
            yield trace
    finally:
        _trace.reset(token)


def run_in(trace: Trace | None, function: Callable[..., Any], *arguments: Any) -> Any:
    if trace is None:
        return function(*arguments)
    with recording(trace):
        return function(*arguments)


def for_threads(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, such that it counts toward the present recording in whichever thread it runs."""
    return partial(run_in, _trace.get(), function)


def include(work: Iterable[tuple[str, Any]]) -> None:
    """Count earlier work as a part of the present recording. It is a trace, or the items of a record."""
    trace = _trace.get()
    if trace is not None:
        trace.update(work)


def name_of(kind: type) -> str:
    """A class from runpy has no module, but its functions know their file."""
    functions = filter(inspect.isfunction, vars(kind).values())
    files = [getattr(sys.modules.get(kind.__module__), "__file__", None)]
    files += [function.__code__.co_filename for function in functions]
    return f"{definitions.module_of(next(filter(None, files), kind.__module__))}:{kind.__name__}"


def include_class(kind: type) -> None:
    """A class that comes from a registry is named by no code, and may inherit all of its methods."""
    name = name_of(kind)
    include([(name, definitions.digest(name))])


class Memo:
    """Values that are computed once, and whose code counts for everyone who asks for them."""

    def __init__(self, always_records: bool = False) -> None:
        """With `always_records`, the code also counts for someone who asks after a caller who did not record."""
        self._always_records = always_records
        self._known: dict[Hashable, tuple[Any, Trace]] = {}

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self._known:
            trace: Trace = set()
            records = self._always_records or _trace.get() is not None
            self._known[key] = run_in(trace if records else None, compute), trace
        value, trace = self._known[key]
        include(trace)
        return value


def record() -> dict[str, str]:
    """The code of the present recording, for a JSON file."""
    work = frozenset(_trace.get() or ())
    included = {name: digest for name, digest in work if isinstance(digest, str)}
    ran = [name for file, line in work if isinstance(line, int) for name in definitions.at_line(file, line)]
    counted = frozenset(name for name in [*ran, *included] if not name.startswith(definitions.WITHOUT_SAY))
    return {name: included.get(name, digest) for name, digest in sorted(_digests_now(counted).items())}


def edits(code: Code) -> list[str]:
    """The definitions behind a record that have changed, gone or come since, spelt as in hooks.centre."""
    now = _digests_now(frozenset(name for name in code if not definitions.is_out_of_sight(name)))
    return sorted(name.replace(":", ".") for name, digest in now.items() if code.get(name) != digest)


def _digests_now(names: frozenset[str]) -> Code:
    """A user's file may be loaded again with other content, and ours cannot."""
    return (_digests if any(name.startswith("yours.") for name in names) else _our_digests)(names)


def _digests(names: frozenset[str]) -> Code:
    return {name: definitions.digest(name) for name in definitions.with_dependencies(names) | names}


_our_digests = lru_cache(maxsize=256)(_digests)
