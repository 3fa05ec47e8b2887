"""Draws a case from a seed.

Each statement is run as it is drawn, on two sets of inputs that differ in every size that may vary. So a module
suits most sizes, though nothing here knows an operation's rules for shapes.
"""

import re
import warnings
from random import Random
from types import SimpleNamespace

import torch
from torch import Tensor, nn

import autoq
from tests.fuzz import images, indices, inputs, operations, recurrent
from tests.fuzz.cases import GLOBALS, Call, Case, assigned, used
from tests.fuzz.inputs import Input

# The shape of x, in which W is the module's width. z is like x, with S for T.
_SHAPES = {"BTW": 10, "BW": 1, "B3TW": 2, "BWTU": 4, "BWT": 1, "BWT2U": 0.3}
_WIDTHS = [16, 16, 16, 8, 12, 24, 32, 32, 48, 64, 3, 5, 17, 70]
_TRIAL_SIZES = [{"B": 2, "T": 7, "S": 7, "U": 6}, {"B": 3, "T": 9, "S": 9, "U": 5}]
_MOST_VALUES = 30_000  # in one tensor of a trial
_ATTEMPTS = 12

_CHOICES = [
    *[autoq.Choice("weight_only")] * 4,
    *[autoq.Choice("dynamic")] * 3,
    *[autoq.Choice("static", "minmax")] * 4,
    autoq.Choice("weight_only", per_channel=False),
    autoq.Choice("weight_only", weight_bits=4),
    autoq.Choice("weight_only", weight_bits=4, group_size=32),
    autoq.Choice("dynamic", per_token=True),
    autoq.Choice("dynamic", per_token=False),
    autoq.Choice("dynamic", symmetric=True, reduce_range=True),
    autoq.Choice("dynamic", smooth=0.5),
    autoq.Choice("dynamic", weight_bits=4, group_size=32),
    autoq.Choice("static", "minmax", symmetric=True, per_channel=False),
    autoq.Choice("static", "minmax", smooth=0.5, reduce_range="weights"),
    autoq.Choice("static", "minmax", weight_bits=4),
    autoq.Choice("bf16"),
]
GROUPS = [*operations.GROUPS, *images.GROUPS, *indices.GROUPS, *recurrent.GROUPS]
ENTRIES = [(group, entry) for group in GROUPS for entry in group.entries]
_HAS_LAYER = re.compile("Linear|Conv|Embedding|Attention|Transformer")
_WORD = re.compile(r"(?<![\w'])[A-Z_]+\b")
_LOCAL = re.compile(r"(?<![\w.'])[a-w](?![\w'])(?! in |\] for )")
_LOCAL_ASSIGNMENT = re.compile(r"([a-w](?:, [a-w])*) = (.*)")


def _expanded(text, random):
    """With its phrases written out and its alternatives chosen."""
    while True:
        while match := re.search(r"\{([^{}]*)\}", text):
            text = text[: match.start()] + random.choice(match[1].split("|")) + text[match.end() :]
        written_out = _WORD.sub(lambda word: operations.PHRASES.get(word[0], word[0]), text)
        if written_out == text:
            return text
        text = written_out


def _near_miss(statements, random):
    place = random.randrange(len(statements))
    statement = statements[place]
    matches = [match for pattern in operations.REPLACEMENTS for match in re.finditer(pattern, statement)]
    if matches and random.random() < 0.5:
        match = random.choice(matches)
        replacement = match.expand(operations.REPLACEMENTS[match.re.pattern])
        statement = statement[: match.start()] + replacement + statement[match.end() :]
    elif match := _LOCAL_ASSIGNMENT.fullmatch(statement):
        statement = f"{match[1]} = {random.choice(operations.NEARLY_NOTHING).replace('VALUE', match[2])}"
    return [*statements[:place], _expanded(statement, random), *statements[place + 1 :]]


def _broadcasts(small, large):
    return len(small) <= len(large) and all(a in (1, b) for a, b in zip(small[::-1], large[::-1], strict=False))


class _Body:
    """The statements so far, and the values that they gave in each trial."""

    def __init__(self, random, calls):
        self.random = random
        self.members, self.statements = {}, []
        self.instance = SimpleNamespace()
        self.trials = [
            GLOBALS | {"self": self.instance} | {name: spec.make() for name, spec in call.inputs.items()}
            for call in map(calls.ordinary, _TRIAL_SIZES)
        ]
        self.floats = ["z", "x"]  # the variables that an entry may work on, the latest last
        self.tensors = []
        self.variables = 0

    def add(self, entry, near_misses=0.0, subject=None):
        """Returns whether the entry could be made to fit."""
        for attempt in range(_ATTEMPTS):
            takes_latest = attempt < _ATTEMPTS // 2 and self.random.random() < 0.85
            x = subject or (self.floats[-1] if takes_latest else self.random.choice(self.floats))
            *statements, last = _expanded(entry, self.random).split("; ")
            statements.append(f"u = {last.strip()}")
            if self.random.random() < near_misses:
                statements = _near_miss(statements, self.random)
            if self._try(*self._filled(statements, x)):
                return True
        return False

    def _filled(self, statements, x):
        """The statements in the module's own names, the members that they need, and their result."""
        random, shape = self.random, self.trials[0][x].shape
        others = [y for y in self.floats if all(_broadcasts(trial[y].shape, trial[x].shape) for trial in self.trials)]
        holes = {
            "X": x,
            "Y": random.choice([y for y in others if y != x] or others),
            "N": shape[-1],
            "C": shape[1],
            "M": random.choice([1, *_WIDTHS]),
            "H": random.choice([1, 2, 2, 4, 4]),
            "DIM": random.randrange(-len(shape), len(shape)),
        }
        members, names, filled = {}, {}, []

        def member(match):
            name = f"m{len(self.members) + len(members)}"
            members[name] = match[1]
            return f"self.{name}"

        def renamed(code):
            return _LOCAL.sub(lambda local: names.get(local[0], local[0]), code)

        for statement in statements:
            statement = _WORD.sub(lambda word: str(holes.get(word[0], word[0])), statement)
            statement = re.sub("<<(.*?)>>", member, statement)
            if not (match := _LOCAL_ASSIGNMENT.fullmatch(statement)):
                filled.append(renamed(statement))
                continue
            value = renamed(match[2])
            if re.fullmatch(r"[\w.]+", value) and (value.startswith("self.") or "." not in value):
                names[match[1]] = value  # only another name for it
                continue
            for local in match[1].split(", "):
                self.variables += 1
                names[local] = f"v{self.variables}"
            filled.append(f"{renamed(match[1])} = {value}")
        return filled, members, names["u"]

    def _try(self, statements, members, result):
        new = [name for statement in statements for name in assigned(statement)]
        code = compile("\n".join(statements), "<trial>", "exec")
        try:
            for name, source in members.items():
                made = eval(source, GLOBALS)
                setattr(self.instance, name, made.eval() if isinstance(made, nn.Module) else made)
            for trial in self.trials:
                exec(code, trial)
                if not all(0 < trial[name].numel() <= _MOST_VALUES for name in new) or trial[result].isnan().any():
                    return False
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError, AttributeError):
            return False
        self.members |= members
        self.statements += statements
        self.tensors += new
        for name in [*new, result]:
            value = self.trials[0][name]
            if isinstance(value, Tensor) and value.dtype is torch.float32 and value.dim() > 1:
                self.floats = [*(other for other in self.floats if other != name), name]
        return True

    def outputs(self):
        """What nothing reads, and now and then something that is read too."""
        read = {name for statement in self.statements if assigned(statement) for name in used(statement)}
        found = [name for name in self.tensors if name not in read or self.random.random() < 0.08]
        return tuple(found or self.tensors[-1:])


class _Calls:
    """Draws the calls of one module."""

    def __init__(self, random):
        self.random = random
        (self.axes,) = random.choices(list(_SHAPES), list(_SHAPES.values()))
        self.width = random.choice(_WIDTHS[:6] + _WIDTHS[-4:-1] if self.axes.startswith("BWT") else _WIDTHS)
        self.mask_dtype = random.choice([torch.int64, torch.int64, torch.bool, torch.float32])
        self.usual_mode = self._mode()
        self.usual_layout = self._layout(len(self.axes)) if random.random() < 0.4 else "contiguous"

    def _mode(self):
        return self.random.choices(["no_grad", "inference_mode", "enable_grad"], [6, 3, 1])[0]

    def _layout(self, rank):
        if self.random.random() < 0.3:
            return self.random.choice(inputs.GAPPED + inputs.EXPANDED)
        channels_last = (0, *range(2, rank), 1)
        batch_first = (0, *self.random.sample(range(1, rank), rank - 1))
        tokens_before_heads = (0, 2, 1, *range(3, rank)) if rank > 2 else (1, 0)
        any_order = tuple(self.random.sample(range(rank), rank))
        return self.random.choice([channels_last, batch_first, tokens_before_heads, any_order])

    def _sizes(self, batches):
        random = self.random
        tokens = random.choice([1, 2, 3, 5, 5, 7, 7, 8, 13, 19, min(self.width, 19)])
        others = tokens if random.random() < 0.85 else random.choice([1, 4, 11])
        return {"B": random.choice(batches), "T": tokens, "S": others, "U": random.choice([1, 4, 5, 6, 9])}

    def _call(self, sizes, floats, masks, ids, mode="no_grad", layout="contiguous", strays=0.0):
        """`strays` is the share of inputs that get a layout of their own."""
        sizes = sizes | {"W": self.width, "2": 2, "3": 3}

        def spec(axes, dtype, values, layout="contiguous"):
            layout = self._layout(len(axes)) if self.random.random() < strays else layout
            shape = tuple(sizes[axis] for axis in axes)
            return Input(shape, dtype, self.random.choice(values), layout, self.random.getrandbits(30))

        specs = {
            "x": spec(self.axes, torch.float32, floats, layout),
            "z": spec(self.axes.replace("T", "S"), torch.float32, [*floats, *["ordinary"] * len(floats)]),
            "mask": spec("BT", self.mask_dtype, masks),
            "ids": spec("BT", torch.int64, ids),
        }
        return Call(mode, specs)

    def ordinary(self, sizes):
        return self._call(sizes, ["ordinary"], ["padded"], ["below 8"])

    def drawn(self, tame):
        """The first call is often a warm-up that shows little. Later ones change values, sizes, and then anything."""
        random, floats = self.random, ["ordinary"] if tame else [*inputs.FLOATS, "ordinary", "large"]
        spiky = ["ordinary"] if tame else ["spikes", "large", "uneven"], ["padded"], ["below 8"]
        anything = floats, list(inputs.MASKS), ["below 8"]
        warm_up = ["ordinary"], ["ones"], ["below 2"]
        usual = self.usual_mode, self.usual_layout
        first_sizes, other_sizes, last_sizes = map(self._sizes, ([1, 1, 1, 2, 3], [2, 3, 4], [1, 2, 3, 5]))
        if not tame and random.random() < 0.08:
            last_sizes[random.choice("BT")] = 0
        last_mode = self.usual_mode if random.random() < 0.8 else self._mode()
        return (
            self._call(first_sizes, *(warm_up if random.random() < 0.75 else anything), *usual),
            self._call(first_sizes, *anything, *usual),
            self._call(other_sizes, ["ordinary"], *anything[1:], *usual),
            self._call(other_sizes, *spiky, *usual),
            self._call(last_sizes, *anything, last_mode, self.usual_layout, strays=0.3),
        )


def fits(entry, seed):
    """Whether the entry can be applied to the inputs that this seed draws."""
    random = Random(seed)
    return _Body(random, _Calls(random)).add(entry)


def _draw_body(random, calls, required):
    body = _Body(random, calls)
    if random.random() < 0.4:
        body.add(random.choice(operations.LAYERS + images.CONVOLUTIONS))
    groups = random.choices(GROUPS, [group.weight for group in GROUPS], k=random.randint(1, 5))
    entries = [(group, random.choice(group.entries)) for group in groups]
    entries.insert(random.randrange(2), required)
    for group, entry in entries:
        if random.random() < group.near_misses:
            body.add(random.choice(operations.EXTREMES))
        if random.random() < 0.15:
            body.add(random.choice(operations.PERMUTATIONS))
        body.add(entry, group.near_misses)
    if not any(map(_HAS_LAYER.search, body.members.values())) and not body.add("LINEAR(X)"):
        body.add("{LINEAR|<<CONV(C, M, 1)>>}(X)", subject="x")
    if random.random() < 0.15:
        body.add(random.choice(operations.WHOLE_AND_PART))
    return body


def _lossy_switch(random, body):
    """Now and then, one of the plan's options that this module may give work to."""
    if sum("Conv" in code for code in body.members.values()) > 2 and random.random() < 0.4:
        return "int8_residuals"
    if any("attention" in statement for statement in body.statements) and random.random() < 0.15:
        return "int8_attention"
    return None


def _choices(random, body, switch):
    layers = [name for name, code in body.members.items() if _HAS_LAYER.search(code)]
    if switch == "int8_residuals":
        return dict.fromkeys(layers, autoq.Choice("static", "minmax"))
    choices = dict.fromkeys(layers, random.choice(_CHOICES))
    if random.random() < 0.3:
        choices |= {name: random.choice([*_CHOICES, *[autoq.Choice("skip")] * 6]) for name in layers[1:]}
    return choices


@torch.no_grad()
def draw(seed):
    """Seeds take the entries in turn, so that a short run has them all."""
    random = Random(seed)
    torch.default_generator.manual_seed(seed)
    calls = _Calls(random)
    with warnings.catch_warnings(action="ignore"):  # torch's, on odd sizes
        body = _draw_body(random, calls, ENTRIES[seed % len(ENTRIES)])
    # A switch that costs accuracy also clips what calibration has not seen, so its calls are tame, and are all seen.
    switch = _lossy_switch(random, body)
    drawn = calls.drawn(tame=bool(switch))
    return Case(
        seed=seed,
        members=body.members,
        statements=tuple(body.statements),
        outputs=body.outputs(),
        decorator=random.choices([None, "inference_mode", "no_grad"], [13, 6, 1])[0],
        choices=_choices(random, body, switch),
        options={name: name == switch for name in ("int8_residuals", "int8_attention")},
        calibration=(calls.ordinary(_TRIAL_SIZES[1]), *(drawn if switch else ())),
        calls=drawn,
    )
