"""Turns what other tools say of a convolution or a pooling into its keys: sides, tensors and the direction."""

from metasched.workloads.parameters import BadValue, integer, sides
from metasched.workloads.shape_files.fields import Fields

_WINDOW = "kernel", "stride", "padding", "dilation", "output_padding"
_SIDES = {letters: [(key, [f"{key}_{x}" for x in letters]) for key in _WINDOW] for letters in ("hw", "dhw")}
_OUTPUTS = {"d": "z", "h": "p", "w": "q"}
_EDGES = dict.fromkeys(("padding_top", "padding_bottom"), "padding_h")
_EDGES |= dict.fromkeys(("padding_left", "padding_right"), "padding_w")
_TENSORS = {"activation": "layout", "filter": "filter_layout", "output": "out_layout"}
_RARE = frozenset(("b", "batch", "direction", "d", "p", "q", "z", *_EDGES, *_TENSORS, *_TENSORS.values()))
_GRADIENTS = {"dgrad": "conv2d_transpose", "wgrad": "conv2d_backward_weight"}
# Other names of the layouts of data and of filters.
_LAYOUTS = {
    "hw": dict.fromkeys(("channels_last", "ohwi", "krsc", "ndhwc"), "nhwc")
    | dict.fromkeys(("channels_first", "oihw", "kcrs", "ncdhw"), "nchw"),
    "dhw": dict.fromkeys(("channels_last", "channels_last_3d", "odhwi", "ktrsc"), "ndhwc")
    | dict.fromkeys(("channels_first", "oidhw", "kctrs"), "ncdhw"),
}


def read_window(fields: Fields, op: str) -> str:
    """Gives the operator, which a depth or a direction may change."""
    if op == "conv2d" and "d" in fields and _has_deep_filter(fields):
        op = "conv3d"
    letters = "dhw" if op == "conv3d" else "hw"
    if _RARE.isdisjoint(fields):
        _join_sides(fields, letters)
        return op
    if op != "conv3d" and fields.get("d", "1") != "1":
        raise BadValue("d", f"{op} has no depth; conv3d has, and needs the filter's too")
    fields.rename("b", "n")
    fields.rename("batch", "n")
    _join_edges(fields)
    _join_sides(fields, letters)
    direction = fields.pop("direction", "forward")
    if direction != "forward" and (direction not in _GRADIENTS or op not in ("conv2d", _GRADIENTS["wgrad"])):
        raise BadValue("direction", f"{op} has no direction {direction!r}; only conv2d has dgrad and wgrad")
    _read_tensors(fields, direction, _LAYOUTS[letters])
    if not fields.keys().isdisjoint(_OUTPUTS.values()):
        _check_output(fields, op, letters)
    if direction == "dgrad":
        _reverse(fields, op)
    return _GRADIENTS.get(direction, op)


def _has_deep_filter(fields: Fields) -> bool:
    """Some tools give a flat convolution a depth of 1."""
    if "kernel_d" in fields:
        return (fields["d"], fields["kernel_d"], fields.get("padding_d", "0")) != ("1", "1", "0")
    return fields.value("kernel").lower().count("x") == 2


def _join_edges(fields: Fields) -> None:
    for side in ("padding_h", "padding_w"):
        edges = [edge for edge in _EDGES if _EDGES[edge] == side]
        if any(edge in fields for edge in edges):
            margins = {fields.pop(edge, fields.get(side, "0")) for edge in edges}
            fields.sources[side] = tuple(edges)
            if len(margins) > 1:
                raise BadValue(side, f"opposite edges must have one padding, not {' and '.join(sorted(margins))}")
            fields.derive(side, margins.pop())


def _join_sides(fields: Fields, letters: str) -> None:
    for key, names in _SIDES[letters]:
        if fields.keys().isdisjoint(names):
            continue
        parts, fields.sources[key] = [fields.pop(name, "") for name in names], tuple(names)
        if "" in parts:
            some = "one side" if parts.count("") == len(parts) - 1 else "two sides"
            raise BadValue(key, f"it gives only {some} of the {key}; give all, or the column {key}")
        whole = parts[0] if len(set(parts)) == 1 else "x".join(parts)
        if (other := fields.setdefault(key, whole)) != whole and len(
            {sides(key, x, len(parts), 0) for x in (other, whole)}
        ) > 1:
            raise BadValue(key, f"they give {key} two values, {other} and {whole}")


def _read_tensors(fields: Fields, direction: str, layouts: dict[str, str]) -> None:
    for tensor, field in _TENSORS.items():
        fields.split_tensor(tensor, f"{tensor}_type", field)
        if layout := fields.get(field, "").lower().removeprefix("torch."):
            fields[field] = layouts.get(layout, layout)
    if fields.get("filter_layout") == "hwio" and fields.get("layout", "nhwc") == fields.get("out_layout", "nhwc"):
        fields["filter_layout"] = fields["out_layout"] = f"{fields.pop('layout', 'nhwc')}_hwio"
    fields.rename("filter_layout", "layout")
    fields.rename("out_layout", "layout")
    # The tensors have their names from the forward pass, so a gradient reads the output's and writes another.
    data, weights, output = (f"{tensor}_type" for tensor in _TENSORS)
    roles = {"dgrad": (output, weights, data), "wgrad": (output, data, weights)}.get(direction)
    if not roles or fields.get(data) == fields.get(weights):  # then a type that differs can only be the result's
        roles = data, weights, output
    fields.set_operand_dtypes(*roles[:2])
    fields.rename(roles[2], "out_dtype")


def _travel(fields: Fields, op: str, letters: str) -> list[tuple[int, int]]:
    """For each side, the size of the output, and how many pixels the last window leaves over."""
    usual = {"stride": fields.value("kernel") if op.endswith("pool2d") else "1", "dilation": "1"}
    window = [
        sides(key, fields.value(key, usual.get(key, "0")), len(letters), int("padding" not in key)) for key in _WINDOW
    ]
    found = []
    for letter, taps, step, margin, gap, extra in zip(letters, *window):
        size, reach = integer(letter, fields.value(letter)), (taps - 1) * gap + 1
        if op == "conv2d_transpose":
            found.append(((size - 1) * step - 2 * margin + reach + extra, 0))
        elif reach > size + 2 * margin:
            raise BadValue("kernel", f"the filter spans {reach} pixels, which is more than the padded {letter}")
        else:
            found.append(divmod(size + 2 * margin - reach + step, step))
    return found


def _check_output(fields: Fields, op: str, letters: str) -> None:
    for letter, (size, _) in zip(letters, _travel(fields, op, letters)):
        if (given := fields.pop(field := _OUTPUTS[letter], str(size))) != str(size):
            raise BadValue(field, f"the other columns give an output of {size}, not {given}; is the padding uneven?")


def _reverse(fields: Fields, op: str) -> None:
    """The gradient of a convolution's data is the transposed convolution from its output to its input."""
    if op != "conv2d" or "epilogue" in fields or fields.get("bias", "0") != "0":
        raise BadValue("direction", "only a conv2d without a bias or an epilogue can be read as dgrad")
    (p, rows), (q, columns) = _travel(fields, op, "hw")
    c, k = (str(integer(key, fields.value(key))) for key in "ck")
    fields.update(h=str(p), w=str(q), c=k, k=c, output_padding=f"{rows}x{columns}")
