"""Makes a failing case as small as it can be while it still fails in the same way."""

from dataclasses import replace

import autoq
from tests.fuzz.cases import VARIABLE, assigned, used
from tests.fuzz.verdict import judge

_PLAINEST = autoq.Choice("weight_only")


def _pruned(case):
    """Without the statements that no output needs."""
    needed, kept = set(case.outputs), []
    for statement in reversed(case.statements):
        if not assigned(statement) or needed.intersection(assigned(statement)):
            kept.append(statement)
            needed.update(used(statement))
    return replace(case, statements=tuple(reversed(kept)))


def _without(items, place):
    return items[:place] + items[place + 1 :]


def _bypassed(case, place, old, new):
    def renamed(code):
        return VARIABLE.sub(lambda name: new if name[0] == old else name[0], code)

    statements = tuple(map(renamed, _without(case.statements, place)))
    return replace(case, statements=statements, outputs=tuple(map(renamed, case.outputs)))


def _fewer_calls(case):
    for place in reversed(range(len(case.calls))):
        yield replace(case, calls=_without(case.calls, place))


def _fewer_outputs(case):
    for statement in case.statements:
        for name in assigned(statement):
            if (name,) != case.outputs:
                yield _pruned(replace(case, outputs=(name,)))
    for place in range(len(case.outputs)):
        yield _pruned(replace(case, outputs=_without(case.outputs, place)))


def _fewer_statements(case):
    for place, statement in reversed(list(enumerate(case.statements))):
        match assigned(statement):
            case []:
                yield _pruned(replace(case, statements=_without(case.statements, place)))
            case [name]:
                for operand in dict.fromkeys(used(statement)):
                    yield _pruned(_bypassed(case, place, name, operand))


def _plainer(case):
    if case.decorator:
        yield replace(case, decorator=None)
    if set(case.choices.values()) != {_PLAINEST}:
        yield replace(case, choices=dict.fromkeys(case.choices, _PLAINEST))
    if any(call.mode != "no_grad" for call in case.calls):
        yield replace(case, calls=tuple(call._replace(mode="no_grad") for call in case.calls))
    for place, call in enumerate(case.calls):
        for name in case.parameters:
            spec = call.inputs[name]
            values = {"mask": "ones", "ids": "below 2"}.get(name, "ordinary")
            for plain in replace(spec, layout="contiguous"), replace(spec, values=values):
                if plain == spec:
                    continue
                calls = list(case.calls)
                calls[place] = call._replace(inputs=call.inputs | {name: plain})
                yield replace(case, calls=tuple(calls))


def _first_failing(candidates, kind, tried):
    for candidate in candidates:
        if str(candidate) in tried:
            continue
        tried.add(str(candidate))
        try:
            failure = judge(candidate).failure
        except Exception:  # what is left is no longer a module that calibration can run
            continue
        if failure and failure.kind == kind:
            return candidate, failure
    return None


def shrunk(case, failure):
    """Returns the smaller case, and its failure."""
    tried = {str(case)}
    for simpler in _fewer_calls, _fewer_outputs, _fewer_statements, _plainer, _fewer_calls:
        while found := _first_failing(simpler(case), failure.kind, tried):
            case, failure = found
    return case, failure
