"""One subgraph with every operation that the row pass computes."""

from itertools import count

from shardline.models.nn.ops import Projection
from shardline.models.quantization.formats import Dense
from shardline.workers.backends.cuda.graph.ir import Operation, Parameter, Value, cut

STREAMS = 3


def every_row_operation(size, dtype):
    """Rows are `size` wide, or hold a few streams of that size. Every result is an output."""
    operations, numbers, wide = [], count(), STREAMS * size

    def weight(*shape):
        return Parameter(next(numbers), shape, Dense(dtype))

    def apply(name, width, *arguments):
        operations.append(Operation(name, arguments, Value(next(numbers), width)))
        return operations[-1].result

    x, streams, column = (Value(next(numbers), width) for width in (size, wide, 1))
    normed = apply("norm", size, apply("centre", size, x), weight(size), None, 0.01, x)
    share = apply("linear", 1, normed, Projection(weight(1, size), weight(1), column), "sigmoid")
    shared = apply("multiply", size, apply("multiply", size, normed, share), column)
    capped = apply("soft_cap", size, apply("scale_by", size, shared, weight(1)), 1.5)
    gates = apply("linear", STREAMS, capped, Projection(weight(STREAMS, size)), "relu2")
    written = apply("add", wide, apply("write_streams", wide, x, gates, STREAMS), streams, weight(wide))
    by_stream = apply("group_norm", wide, written, weight(wide), size, 0.01)
    by_head = apply("group_norm", wide, apply("write_streams", wide, x, None, STREAMS), weight(8), 8, 0.01)
    matches = apply("match_streams", wide, by_stream, by_head, size)
    read = apply("read_streams", size, streams, matches, STREAMS)
    apply("add", size, apply("scale", size, read, -0.5), apply("columns", size, streams, range(8, 8 + size)), None)
    apply("group_norm", wide, streams, weight(size), size, 0.01)
    apply("group_norm", wide, apply("join", wide, read, x, capped), weight(wide), size, 0.01)
    apply("join", wide + size, streams, x)
    return cut(operations, [each.result for each in operations]).subgraph
