"""What a typical thread of a kernel does, from the routes through its machine code.

Nothing runs, so the route has to be inferred. It must move the thread's data, as widely as any
route does, with no needless tensor, and no subroutine or second sweep that it can avoid: those hold
rare cases, such as a subnormal divisor or a tensor's last few elements. Of such routes it is the
longest, so the count is an upper bound wherever a kernel chooses at run time.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import networkx as nx

from bench.audit.listings import Instruction

_END = -1
_Widths = tuple[int, ...]  # Of some accesses, widest first.


class _Part(NamedTuple):
    loads: _Widths = ()
    stores: _Widths = ()

    def __add__(self, other: "_Part") -> "_Part":  # type: ignore[override]
        both = zip(self, other, strict=True)
        return _Part(*(tuple(sorted(a + b, reverse=True)) if b else a for a, b in both))


class Thread(NamedTuple):
    instructions: float
    bits: int  # The narrowest access that its data needs.


def _blocks(code: list[Instruction]) -> nx.DiGraph:
    """Return the basic blocks that can be reached, named for their first instructions."""
    ends = [i for i, step in enumerate(code) if step.jumps_to is not None or not step.goes_on]
    targets = {step.jumps_to for step in code if step.jumps_to is not None}
    starts = sorted({0, len(code), *targets, *(i + 1 for i in ends)})
    graph = nx.DiGraph()
    for start, stop in itertools.pairwise(starts):
        graph.add_node(start, code=code[start:stop])
        last = code[stop - 1]
        if last.jumps_to is not None:
            graph.add_edge(start, last.jumps_to)
        if last.goes_on or last.jumps_to is None:
            graph.add_edge(start, stop if last.goes_on else _END)
    return graph.subgraph({0, *nx.descendants(graph, 0)}).copy()


def _open_loops(graph: nx.DiGraph) -> tuple[set[int], set[int]]:
    """Make each loop run once and leave. Return their blocks, and the heads of those that store."""
    looped: set[int] = set()
    sweeps = set()
    # After an atomic, only the last block goes on, to add up the others' sums. That is no step.
    arrivals = [b for b, code in graph.nodes(data="code") if any(s.atomic for s in code or ())]
    finish = {block for arrival in arrivals for block in nx.descendants(graph, arrival)}
    for loop in list(nx.strongly_connected_components(graph)):
        inner = graph.subgraph(loop).copy()
        if not inner.edges:
            continue
        looped |= loop - finish
        head = min(block for block in loop if block == 0 or set(graph.pred[block]) - loop)
        if any(step.stores for block in loop for step in graph.nodes[block]["code"]):
            sweeps.add(head)
        exits = {after for block in loop for after in graph[block]} - loop or {_END}
        order = {block: i for i, block in enumerate(nx.dfs_postorder_nodes(inner, head))}
        for source, target in inner.edges:
            if order[target] >= order[source]:
                graph.remove_edge(source, target)
                if target == head:
                    graph.add_edges_from((source, after) for after in exits)
    return looped, sweeps


def _routes(code: list[Instruction], steps: int) -> Iterator[tuple[_Part, bool, int, int, int]]:
    """Yield the accesses, whether they loop, the detours, and the cost outside and inside loops.

    A detour is a call or a sweep. Of routes that differ only in cost, the longest alone comes.
    """
    graph = _blocks(code)
    looped, sweeps = _open_loops(graph)
    sweeps_in_a_loop = bool(sweeps)
    best: dict[int, dict[tuple[_Part, int], tuple[int, int]]] = {0: {(_Part(), 0): (0, 0)}}
    for block in nx.topological_sort(graph):
        if block == _END:
            continue
        own, inside = graph.nodes[block].get("code", []), block in looped
        moving = own if inside == sweeps_in_a_loop else []
        part = _Part(*(tuple(filter(None, (s[kind] for s in moving))) for kind in (-2, -1)))
        cost, calls = (
            sum(step.cost for step in own),
            sum(step.call for step in own) + (block in sweeps),
        )
        for (before, called), (once, each) in best.pop(block, {}).items():
            state = before + part, called + calls
            total = (once, each + cost) if inside else (once + cost, each)
            for after in graph[block]:
                rival = best.setdefault(after, {}).get(state, (-1, 0))
                if total[0] + steps * total[1] > rival[0] + steps * rival[1]:
                    best[after][state] = total
    for (part, calls), (once, each) in best[_END].items():
        yield part, sweeps_in_a_loop, calls, once, each


def _narrowest(widths: _Widths, needed: int) -> int:
    """The narrowest of the widest accesses that add up to ``needed`` bits, or 0 if none do."""
    bits = 128
    for width in widths:
        if needed > 0:
            bits, needed = width, needed - width
    return 0 if needed > 0 else bits


def typical_thread(
    code: list[Instruction], steps: int = 1, read: int = 0, written: int = 0, unrolled: bool = False
) -> Thread:
    """The thread takes ``steps``, each of which reads and writes so many bytes.

    With ``unrolled``, a loop that writes more than that is taking several steps at once.
    """
    candidates = []
    for (loads, stores), loops, calls, once, each in _routes(code, steps):
        held = steps if not loops else max(sum(stores) // (8 * written), 1) if unrolled else 1
        bits = min(_narrowest(loads, 8 * read * held), _narrowest(stores, 8 * written * held))
        if bits:
            spare = (sum(stores), loads.count(128)) if read else (0, 0)
            rank = bits, -spare[0], -calls, -spare[1]
            candidates.append((rank, Thread(once + each * steps / held, bits)))
    if not candidates:
        raise ValueError(f"No route reads {read} bytes and writes {written} in each step.")
    return max(candidates)[1]


def main_loop(code: list[Instruction]) -> int:
    """Count the instructions in the first inner loop that has matrix products, if any does."""
    for end, step in enumerate(code):
        loop = [] if step.jumps_to is None else code[step.jumps_to : end + 1]
        if any(own.product for own in loop):
            return len(loop)
    return 0
