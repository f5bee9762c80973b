"""The codes of the errors that a release's source raises, which no test could all bring on."""

import ast

# Their codes are those of findings.
_BUILDING = {"doctor", "build", "builder"}


def error_codes(package):
    files = [p for p in package.rglob("*.py") if p.relative_to(package).parts[0] not in _BUILDING]
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text()))]
    places = _places_of_code(nodes)
    found = []
    for node in nodes:
        match node:
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), arguments, keywords) if (
                name in places
            ):
                found += [arguments[place] for place in places[name] if place < len(arguments)]
                found += [keyword.value for keyword in keywords if keyword.arg == "code"]
            case ast.Assign([target], value) | ast.AnnAssign(target, value=value) if value:
                pairs = [(target, value)]
                if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
                    pairs = zip(target.elts, value.elts, strict=False)
                found += [v for name, v in pairs if ast.unparse(name) in ("code", "default_code")]
            case ast.Dict(keys, values) if "'error'" in map(ast.unparse, filter(None, keys)):
                pairs = zip(keys, values, strict=True)
                found += [value for key, value in pairs if key and ast.unparse(key) == "'code'"]
    return {code for node in found for code in _texts(node)}


def _places_of_code(nodes):
    """For each function or class that takes a `code`, where it stands among the arguments."""
    places = {}

    def note(name, parameters):
        if "code" in (parameters := [one for one in parameters if one != "self"]):
            places.setdefault(name, set()).add(parameters.index("code"))

    def parameters_of(function):
        return [one.arg for one in (*function.args.posonlyargs, *function.args.args)]

    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name != "__init__":
            note(node.name, parameters_of(node))
    for kind in classes:
        note(kind.name, [ast.unparse(n.target) for n in kind.body if isinstance(n, ast.AnnAssign)])
        for node in kind.body:
            if isinstance(node, ast.FunctionDef) and node.name == "__init__":
                note(kind.name, parameters_of(node))
    while heirs := {
        kind.name: places[base]
        for kind in classes
        for base in map(ast.unparse, kind.bases)
        if base in places and kind.name not in places
    }:
        places |= heirs
    return places


def _texts(node):
    match node:
        case ast.Constant(str(text)) if text.isidentifier():
            return [text]
        case ast.IfExp(_, first, second):
            return _texts(first) + _texts(second)
    return []
