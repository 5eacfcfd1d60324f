"""Matching the results of tools to the calls that asked for them."""

from collections import Counter, defaultdict, deque

from gprm_jax.text.chat_parts import Part


def match_results(turns: list[list[Part]], notes: Counter[str]) -> list[list[Part]]:
    """Return each turn's parts, with every result that has a call moved into its `results`.

    A result is matched by id, even to an earlier turn's call. Otherwise it is matched within its
    turn, by the tool's name or else by order.
    """
    latest: dict[str, deque[Part]] = {}
    turns = [_match_by_id(parts, latest) for parts in turns]
    return [_match_by_order(_match_by_name(parts), notes) for parts in turns]


def _match_by_id(parts: list[Part], latest: dict[str, deque[Part]]) -> list[Part]:
    """Return the parts left after matching. `latest` gathers the latest calls with each id."""
    rest, ids = [], set()
    for part in parts:
        if part.kind == "result" and (calls := latest.get(part.call_id or part.own_id)):
            # The last call stays in the queue, since a tool may send its result in pieces.
            call = calls.popleft() if len(calls) > 1 else calls[0]
            call.results.append(part)
            continue
        if part.kind == "call" and part.call_id:
            # Some servers number their calls afresh in each turn, or give all the same id.
            if part.call_id not in ids or latest[part.call_id][-1].results:
                latest[part.call_id] = deque()
            latest[part.call_id].append(part)
            ids.add(part.call_id)
        rest.append(part)
    return rest


def _match_by_name(parts: list[Part]) -> list[Part]:
    """Return the parts left after giving each result to the next unanswered call of its tool."""
    waiting: defaultdict[str, deque[Part]] = defaultdict(deque)
    for call in _unanswered(parts):
        waiting[call.name].append(call)
    rest = []
    for part in parts:
        calls = waiting[part.name]
        if part.kind == "result" and part.name and calls and _may_answer(part, calls[0]):
            calls.popleft().results.append(part)
        else:
            rest.append(part)
    return rest


def _match_by_order(parts: list[Part], notes: Counter[str]) -> list[Part]:
    """Return the parts left after matching in order, if there is one result for each call."""
    calls, results = _unanswered(parts), [part for part in parts if part.kind == "result"]
    if len(calls) == len(results) and all(map(_may_answer, results, calls)):
        for call, result in zip(calls, results, strict=True):
            call.results.append(result)
        return [part for part in parts if part.kind != "result"]
    if results and any(part.kind == "call" for part in parts):
        notes["results that match no one call, kept as unmatched"] += len(results)
    return parts


def _unanswered(parts: list[Part]) -> list[Part]:
    return [part for part in parts if part.kind == "call" and not part.results]


def _may_answer(result: Part, call: Part) -> bool:
    """Return whether a result that no id tied to a call could still be that of `call`."""
    names_differ = result.name and call.name and result.name != call.name
    return not (names_differ or (result.call_id and call.call_id))
