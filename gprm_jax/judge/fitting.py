"""Finding how many of a solution's last steps a prompt must leave out."""

from bisect import bisect_left
from collections.abc import Callable
from weakref import WeakKeyDictionary

from gprm_jax.judge.trace import Trace

# With fewer later steps than this, bisection takes hardly more tries than a walk.
_MANY_STEPS = 16
_LONGEST_WALK = 5

# Neighbouring steps leave out nearly as many, so each search starts where the last one ended.
# That cannot change its result as long as leaving out a step never lengthens a prompt.
_last_dropped: WeakKeyDictionary[Trace, int] = WeakKeyDictionary()


def fewest_to_drop(trace: Trace, later: int, fits_without: Callable[[int], bool]) -> int:
    """Return the first number up to `later` that fits, or `later + 1` if none does."""
    dropped = _last_dropped.get(trace, 0) if later >= _MANY_STEPS else 0
    for _ in range(_LONGEST_WALK):
        if not 0 < dropped < later:
            break
        if not fits_without(dropped):
            dropped += 1
        elif fits_without(dropped - 1):
            dropped -= 1
        else:
            _last_dropped[trace] = dropped
            return dropped
    if fits_without(0):
        _last_dropped.pop(trace, None)
        return 0
    dropped = _last_dropped[trace] = bisect_left(range(later + 1), True, key=fits_without)
    return dropped
