"""Ending the lifetimes of an array's old values, so that a sequence of writes can be in place.

The builder makes two rewrites that let an unread write disappear. Store-to-load forwarding gives a read of a
just-written window the stored values, and dead store elimination starts a second write to that window from
the array before the first. If the first write survives, both rewrites keep an old array alive, so this pass
reverts them.
"""

from __future__ import annotations

from collections.abc import Sequence

from nbtensor._graph.symbols import Kind, Symbol, Write, base_of, loop_of

_MAP, _FOLD, _WRITE, _CALL = Kind.MAP, Kind.FOLD, Kind.WRITE, Kind.CALL


def sequence_writes(symbols: Sequence[Symbol]) -> tuple[list[Symbol], dict[Symbol, Symbol]]:
    """Return the rewritten symbols in order, and the replacement for each symbol that has changed."""
    rewritten, changed = list[Symbol](), dict[Symbol, Symbol]()
    latest: dict[tuple[Symbol, Write], Symbol] = {}  # the latest write to each window of each base
    holders: dict[Symbol, Symbol] = {}  # for stored values, the write from which they can be read back
    views: dict[Symbol, Symbol] = {}  # the view of what each write has stored
    overwritten: set[Symbol] = set()
    for old in symbols:
        kind, inputs, key = old.kind, [changed.get(source, source) for source in old.inputs], None
        if kind is _WRITE:
            if len(inputs) == 2 and not old.detail.adds:
                key = inputs[0], old.detail
                if key in latest and latest[key] not in overwritten and inputs[0].kind is not Kind.EMPTY:
                    inputs[0] = latest[key]
            overwritten.add(inputs[0])
        elif kind is _CALL and (loop := loop_of(old)) is not None:
            overwritten.update(inputs[: len(loop.nexts)])
        if holders and (kind is _MAP or kind is _WRITE or kind is _FOLD):
            for k in range(1 if kind is _WRITE else 0, len(inputs)):
                if (write := holders.get(inputs[k])) is not None and write not in overwritten:
                    if write not in views:
                        views[write] = _written_by(write)
                        rewritten.append(views[write])
                    inputs[k] = views[write]
        x, sources = old, tuple(inputs)
        if sources != old.inputs:
            x = changed[old] = Symbol(kind, x.shape, x.dtype, x.device, sources, x.detail, x.name, x.number)
        rewritten.append(x)
        if key is not None:
            latest[key] = x
            values, base = x.inputs[1], base_of(x.inputs[1])
            if base.kind is not Kind.CONSTANT and base.size >= values.size:  # a broadcast costs less to read
                holders[values] = x
    return rewritten, changed


def _written_by(write: Symbol) -> Symbol:
    window = write.detail.window
    return Symbol(Kind.VIEW, window.shape, write.dtype, write.device, (write,), window, "", write.number)
