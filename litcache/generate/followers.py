"""Several ranks: the first one schedules, and sends what it does to the caches to the others, which follow.

Inside `lead`, only the first rank runs. Whatever it does to the model goes through `on_every_rank` or `carry_out`, and
the followers make the same call. With one rank, or outside `lead`, those are plain calls.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from litcache.caches.history import SequenceKey
from litcache.errors import CacheError, DeviceMemoryError, LitCacheError, first_line, is_out_of_memory
from litcache.gpt import GPT
from litcache.ranks import end_run
from litcache.runtime.executor import Executor
from litcache.runtime.outputs import Outputs
from litcache.runtime.plan import Plan

Result = TypeVar("Result")
Owner = Executor | GPT


class _SharedCall(NamedTuple):
    """A call that every rank makes, with its own model or executor as the first argument."""

    function: Callable[..., Any]
    arguments: tuple[object, ...]
    is_for_executor: bool
    has_collectives: bool
    spoils: Sequence[SequenceKey]  # if it fails, the ranks may differ in these sequences, so all of them free those


class _End(NamedTuple):
    """What the first rank's work came to."""

    result: Any
    error: Exception | None


def lead(owner: Owner, work: Callable[[], Result]) -> Result:
    """Does the work on the first rank while the others follow. All ranks must call it, and all get the result."""
    ranks = owner.ranks
    if ranks.count == 1 or ranks.is_leading:
        return work()
    if ranks.index > 0:
        followed: Result = _follow(owner)
        return followed
    ranks.is_leading = True
    try:
        result = work()
    except BaseException as error:
        with contextlib.suppress(LitCacheError):  # they may have died of the same cause
            ranks.decide(_End(None, portable(error)))
        raise
    finally:
        ranks.is_leading = False
    ranks.decide(_End(result, None))
    return result


def on_every_rank(
    owner: Owner,
    function: Callable[..., Result],
    *arguments: object,
    has_collectives: bool = False,
    spoils: Sequence[SequenceKey] = (),
) -> Result:
    """Calls `function(owner, *arguments)` here and on the followers. If it fails on any rank, it raises here."""
    if not owner.ranks.is_leading:
        return function(owner, *arguments)
    call = _SharedCall(function, arguments, isinstance(owner, Executor), has_collectives, spoils)
    with _uninterrupted():
        owner.ranks.decide(call)
        result: Result = _make(call, owner)
    return result


def carry_out(executor: Executor, plan: Plan, borrow_logits: bool = False) -> Outputs:
    """`Executor.run` on every rank.

    What allocates caches is sent apart from the passes through the network. So a rank whose memory runs out there can
    say so, and leaves no other waiting in a collective. A step that only decodes is one message, with no answer.
    """
    if not executor.ranks.is_leading:
        return executor.run(plan, borrow_logits)
    growing = executor.outgrowing(plan.appends)
    targets = [reuse.target for reuse in plan.reuses]
    if growing or targets:
        on_every_rank(executor, Executor.allocate, plan, spoils=[*targets, *growing])
    passes = Plan(appends=plan.appends, hidden_layers=plan.hidden_layers)
    if not plan.appends:
        outputs = executor.run(passes)
    else:
        outputs = on_every_rank(
            executor, Executor.run, passes, borrow_logits, has_collectives=True, spoils=list(plan.appends)
        )
    if plan.checkpoints:
        on_every_rank(executor, Executor.run, Plan(checkpoints=plan.checkpoints), spoils=plan.checkpoints)
    return outputs


def portable(error: BaseException) -> LitCacheError:
    """The error as another rank is told it. A user's own class of error might not survive the way."""
    if isinstance(error, LitCacheError):
        kind = next(each for each in (DeviceMemoryError, CacheError, LitCacheError) if isinstance(error, each))
        return kind(str(error))
    if is_out_of_memory(error):
        return DeviceMemoryError(f"A rank has run out of memory ({first_line(error)}).")
    return LitCacheError(first_line(error))


def _follow(owner: Owner) -> Any:
    """Makes the calls that the first rank sends, until it sends its result."""
    ranks = owner.ranks
    last_error = None
    while isinstance(message := ranks.decide(None), _SharedCall):
        try:
            _make_as_follower(message, owner)
            last_error = None
        except Exception as error:  # the first rank knows of it, and decides what comes next
            if ranks.is_out_of_step:
                raise
            last_error = error.with_traceback(None)  # whose frames would keep tensors alive
    assert isinstance(message, _End)
    if message.error is not None:
        raise last_error or message.error
    return message.result


def _make_as_follower(call: _SharedCall, owner: Owner) -> None:
    if not call.is_for_executor:
        _make(call, owner)
        return
    executor = owner if isinstance(owner, Executor) else owner.executor
    assert executor is not None
    with executor.access(check=None):
        _make(call, executor)


def _make(call: _SharedCall, owner: Owner) -> Any:
    """Makes the call on this rank. Either it succeeds on all ranks or it raises on all."""
    try:
        if call.has_collectives:
            return _make_together(call, owner)
        return _make_and_compare(call, owner)
    except Exception:
        for key in call.spoils:
            assert isinstance(owner, Executor)
            owner.pool.free(key)
        raise


def _make_together(call: _SharedCall, owner: Owner) -> Any:
    ranks = owner.ranks
    ranks.progress = 0
    try:
        return call.function(owner, *call.arguments)
    except Exception as error:
        if not ranks.have_failed_alike():
            ranks.is_out_of_step = True
            if ranks.ends_if_out_of_step:
                end_run(f"Rank {ranks.index} cannot go on with the others. {first_line(error)}")
        raise


def _make_and_compare(call: _SharedCall, owner: Owner) -> Any:
    try:
        result = call.function(owner, *call.arguments)
    except Exception as error:
        owner.ranks.collect(portable(error))
        raise
    errors: list[LitCacheError | None] = owner.ranks.collect(None)
    first_error = next(filter(None, errors), None)
    if first_error is not None:
        raise first_error
    return result


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Puts Ctrl-C off until the call is over, since the followers would wait in the middle of it for ever."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    interrupts = []
    signal.signal(signal.SIGINT, lambda *_: interrupts.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if interrupts:
            raise KeyboardInterrupt
