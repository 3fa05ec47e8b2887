"""Makes static codes before a move of their values, or in the elementwise operation that computes them."""

from collections.abc import Sequence
from dataclasses import replace

from autoq.engine.ir.dtypes import UINT8
from autoq.engine.ir.graph import Graph, pruned
from autoq.engine.ir.native_ops import Normalize, matrix_shape
from autoq.engine.ir.native_tensors import Map, MapOperation, Move, Piece
from autoq.engine.ir.ops import Op
from autoq.engine.ir.sizes import hint, product
from autoq.engine.ir.views import View
from autoq.engine.passes.emitter import moving
from autoq.engine.passes.target import Target

_LEAST_WIDTH = 16  # a shorter line wastes most of the vectors that quantize it


def _before_move(graph: Graph, quantizer: Normalize, move: Move) -> list[Op] | None:
    """Codes are a quarter as much to move, and the operation before the move may be able to write them itself."""
    (codes,) = quantizer.codes
    source, *other_sources = dict.fromkeys(view.buffer for view in move.reads)
    rows, width = quantizer.x.shape
    if other_sources or source.shape[-1:] != (width,) or codes.quantization.factor:
        return None
    if not graph.guards.match([source.size], [rows * width]):
        return None
    x = View(source, (product(source.shape[:-1]), width), (width, 1))
    data = View.new(UINT8, x.shape)
    pieces = tuple(piece._replace(values=replace(piece.values, buffer=data.buffer)) for piece in move.pieces)
    places = tuple(replace(place, buffer=codes.data.buffer) for place in move.out)
    return [replace(quantizer, x=x, codes=(codes._replace(data=data),)), Move(pieces=pieces, out=places)]


def _earlier(graph: Graph, op: Op) -> list[Op] | None:
    """For a static quantizer that alone reads all of a result."""
    if not isinstance(op, Normalize) or op.kind or len(op.codes) != 1 or not op.codes[0].quantization.is_static:
        return None
    if not op.x.is_flat() or len(graph.readers[op.x.buffer]) != 1:
        return None
    writer = graph.writer.get(op.x.buffer)
    if isinstance(writer, Move):
        return _before_move(graph, op, writer)
    if not isinstance(writer, Map) or not isinstance(writer.out, View):
        return None
    if writer.operation is MapOperation.COPY and not writer.activation:
        move = moving([Piece(writer.operands[0])], [writer.out])
        if move and (swapped := _before_move(graph, op, move)):
            return swapped
    if matrix_shape(writer.out) == op.x.shape and hint(op.x.shape[1]) >= _LEAST_WIDTH:
        return [replace(writer, out=op.codes[0])]
    return None


def quantize_early(graph: Graph, target: Target) -> Sequence[Op]:
    while True:
        ops = [new for op in graph.ops for new in _earlier(graph, op) or [op]]
        if ops == list(graph.ops):
            return ops
        graph = replace(graph, ops=pruned(ops, graph.outputs))
