"""The C job of a recurrence."""

from autoq.engine.ir.layers import Product
from autoq.engine.ir.recurrent_ops import Recurrence
from autoq.engine.native.jobs import Fields, Job
from autoq.engine.program.jobs import jobs_of


def _step_product(layer: Product) -> Fields:
    assert layer.quantization
    codes = {"qmax": layer.quantization.qmax, "symmetric": layer.quantization.symmetric}
    return {"weights": layer.weights, "scale": layer.scale, "bias": layer.bias, **codes}


@jobs_of.register
def _recurrence(op: Recurrence) -> list[Job]:
    outer, inner, _ = op.out.shape
    if op.batch_first:
        rows = {"sequences": outer, "steps": inner, "sequence_rows": inner, "step_rows": 1}
    else:
        rows = {"steps": outer, "sequences": inner, "step_rows": inner, "sequence_rows": 1}
    fields = {
        **rows,
        **dict(zip(("first_hidden", "first_cell"), op.first_state, strict=False)),
        **dict(zip(("hidden", "cell"), op.last_state, strict=False)),
        "kind": op.kind,
        "width": op.last_state[-1].shape[1],
        "reverse": op.reverse,
        "recurrent": _step_product(op.recurrent),
        "projection": _step_product(op.projection) if op.projection else None,
        "gates": op.gates,
        "out": op.out,
    }
    dimensions = op.recurrent.dimensions
    return [Job("Recurrence", fields, 4 * outer * inner * dimensions.inputs * dimensions.outputs)]
