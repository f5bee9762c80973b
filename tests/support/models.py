"""Small models whose right answers are easy to state."""

import onnx


def graph(text, opset=17):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {text}')


def scale(factor=2.0, shape="N, 4"):
    """y = x * factor"""
    return graph(
        f"g (float[{shape}] x) => (float[{shape}] y) <float k = {{{factor}}}> {{ y = Mul(x, k) }}"
    )


def positions(count):
    """y = x + [0, 1, 2, ...], for rows of up to `count` values."""
    table = ", ".join(map(str, range(count)))
    return graph(f"""g (float[N, L] x) => (float[N, L] y)
        <float[{count}] table = {{{table}}}, int64 zero = {{0}}, int64 one = {{1}}> {{
        shape = Shape(x)
        length = Gather(shape, one)
        places = Range(zero, length, one)
        extra = Gather(table, places)
        y = Add(x, extra)
    }}""")


def profile_of(**corners):
    """A profile as the option has it, from each input's min, opt and max."""
    return {
        name: dict(zip(("min", "opt", "max"), own, strict=True)) for name, own in corners.items()
    }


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


def with_defaults(gain=2):
    """y = x * gain + state. `gain` holds for a whole run, and `state` has a row for each of x."""
    return graph(f"""
        g (float[N, 2] x, float gain, float[N, 2] state) => (float[N, 2] y)
        <float gain = {{{gain}}}, float[1, 2] state = {{10, 20}}> {{
            scaled = Mul(x, gain)
            y = Add(scaled, state)
        }}""")


def repeating():
    """`y` is each string twice over."""
    return graph("g (string[N] text) => (string[N] y) { y = StringConcat(text, text) }", 20)


def word_classifier(classes='classlabels_strings = ["sad", "glad"]', pad="#"):
    """As skl2onnx exports one. A class's score is the count of its word: "bad", then "good"."""
    imports = '"" : 17, "ai.onnx.ml" : 1, "com.microsoft" : 1'
    kind = "string" if "strings" in classes else "int64"
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: [{imports}]>
        g (string[N] text) => ({kind}[N] output_label, seq(map({kind}, float)) output_probability)
        {{
            lower = StringNormalizer <case_change_action = "LOWER"> (text)
            words = com.microsoft.Tokenizer
                <mark = 0, mincharnum = 1, pad_value = "{pad}", tokenexp = "[a-z]+"> (lower)
            flat = Flatten(words)
            counts = TfIdfVectorizer <mode = "TF", min_gram_length = 1, max_gram_length = 1,
                max_skip_count = 0, ngram_counts = [0], ngram_indexes = [0, 1],
                pool_strings = ["bad", "good"]> (flat)
            output_label, scores = ai.onnx.ml.LinearClassifier
                <{classes.replace("int64s", "ints")}, coefficients = [1.0, 0.0, 0.0, 1.0],
                intercepts = [0.0, 0.0]> (counts)
            output_probability = ai.onnx.ml.ZipMap <{classes}> (scores)
        }}""")


def accumulator():
    """`y` is the sum so far. Its state has the batch on the second axis, as an LSTM's has."""
    return graph("""
        g (float[N, 2] x, float[1, N, 2] total) => (float[N, 2] y, float[1, N, 2] next_total)
        <int64[1] first = {0}> {
            next_total = Add(total, x)
            y = Squeeze(next_total, first)
        }""")
