"""Models that are harmless but for some values."""

from tests.support.models import graph

ENDLESS = {"x": [[-3e38]]}
FATAL_DIVISION = {"x": [[-(2**63)]], "by": [[-1]]}


def loop():
    """y = x, but ENDLESS never ends."""
    return graph("""
        g (float[N, 1] x) => (float[N, 1] y) <float limit = {-1e38}> {
            least = ReduceMin <keepdims = 0> (x)
            go = Less(least, limit)
            y = Loop("", go, x) <body = step (int64 i, bool on, float[N, 1] a)
                => (bool still, float[N, 1] b) {
                    still = Identity(on)
                    b = Identity(a)
                }>
        }""")


def hog():
    """The sum of a matrix of ones of that size."""
    return graph("""
        g (int64[2] size) => (float y) {
            ones = ConstantOfShape <value = float[1] {1}> (size)
            y = ReduceSum <keepdims = 0> (ones)
        }""")


def divide():
    return graph("g (int64[N, 1] x, int64[N, 1] by) => (int64[N, 1] y) { y = Div(x, by) }")
