"""Small models whose right answers are easy to state."""

import onnx


def graph(text, opset=17):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {text}')


def scale(factor=2.0, shape="N, 4"):
    """y = x * factor"""
    return graph(
        f"g (float[{shape}] x) => (float[{shape}] y) <float k = {{{factor}}}> {{ y = Mul(x, k) }}"
    )


def identity(kind, shape="N, 2"):
    return graph(f"g ({kind}[{shape}] x) => ({kind}[{shape}] y) {{ y = Identity(x) }}")


def leaking(strength=1e-6):
    """Each row gains a trace of the batch's mean."""
    return graph(f"""
        g (float[N, 4] x) => (float[N, 4] y) <float k = {{{strength:.10f}}}> {{
            mean = ReduceMean <axes = [0]> (x)
            trace = Mul(mean, k)
            y = Add(x, trace)
        }}""")


def lookup():
    """y = 10 * (ids + 1) for ids from 0 to 3, by a table."""
    return graph("""
        g (int64[N, L] ids) => (float[N, L] y) <float[4] table = {10, 20, 30, 40}> {
            y = Gather(table, ids)
        }""")


def fragile():
    """y = x, but a value of 1000 or more fails the run, which no check can foresee."""
    return graph("""
        g (float[N, 1] x) => (float[N, 1] y) <float[1] table = {0}, float limit = {1000}> {
            high = GreaterOrEqual(x, limit)
            index = Cast <to = 7> (high)
            zero = Gather(table, index)
            y = Add(x, zero)
        }""")


def masked_sum():
    """`y` is 2 * x at each position, and `total` the sum of those that the mask keeps."""
    return graph("""
        g (float[N, L] x, int64[N, L] mask) => (float[N, L] y, float[N, 1] total)
        <int64[1] axis = {1}> {
            y = Add(x, x)
            weights = Cast <to = 1> (mask)
            kept = Mul(y, weights)
            total = ReduceSum(kept, axis)
        }""")
