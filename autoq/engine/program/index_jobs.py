"""The C jobs of the operations on integers and booleans."""

from autoq.engine.ir.native_indices import Evaluate, Require, Scan
from autoq.engine.ir.sizes import Int, product
from autoq.engine.ir.views import View
from autoq.engine.native.jobs import Fields, Job
from autoq.engine.program.jobs import jobs_of


def _typed(operand: View | Int) -> Fields:
    if isinstance(operand, View):
        return {"data": operand, "type": operand.dtype.name, "stride": operand.strides}
    return {"type": "int64", "number": operand}


@jobs_of.register
def _evaluate(op: Evaluate) -> list[Job]:
    operands = {name: _typed(operand) for name, operand in zip("abc", op.operands, strict=False)}
    fields = {"size": op.out.shape, "function": f"integer_{op.function}", "out": _typed(op.out), **operands}
    return [Job("Evaluate", fields, 8 * product(op.out.shape))]


@jobs_of.register
def _scan(op: Scan) -> list[Job]:
    rows, count = op.x.shape
    fields = {"rows": rows, "count": count, "tally": f"tally_{op.kind}", "x": _typed(op.x), "out": _typed(op.out)}
    return [Job("Scan", fields, 8 * rows * count)]


@jobs_of.register
def _require(op: Require) -> list[Job]:
    return [Job("Require", {"x": _typed(op.x), "expected": op.expected}, 0)]
