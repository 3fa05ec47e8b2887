"""The entries for integers and booleans. `operations.py` says how to write one."""

from tests.fuzz.operations import Group

CASTS = [
    "X.{half()|bfloat16()|double()|long()|int()|bool()}.{float()|to(torch.float32)|type_as(X)}",
    "X * ids[..., None].{to(torch.bool)|bool()|type(torch.bool)|to(torch.uint8)|float()|to(X)}",
    "X * {mask|ids}.{to(torch.bool)|bool()|long()}.reshape(X.shape[0], *[1] * (X.dim() - 2), -1)[..., :1]",
    "X + (ids * {100|0.5|16777217})[..., None].{to(torch.uint8)|to(torch.int8)|long()|int()|half()|float().long()}",
    "{X.double() * Y|X.half()|X.argmax(DIM)|X > Y|X.isnan()|X.softmax(-1, dtype=torch.float64)}",
    "X.sum(DIM, dtype=torch.float64).float()",
]

# Each of these leaves integers or booleans of [batch, tokens] in `i`, which are exact and so may be an output too.
_INTEGERS = [
    "i = {ids|ids.int()|ids - 3} {+|-|*|&|^} {ids.flip(1)|3|-2|ids.shape[1]|torch.arange(ids.shape[1])|KEEP}",
    "i = (ids - 3) {//|%} {2|-3|ids.shape[1]|(ids + 1)}",
    "i = (ids - 3).{abs()|sign()|neg()|bitwise_not()|clamp(-1, 2)|clamp(max=ids.shape[1] - 2)|clamp(min=ids // 2)}",
    "i = torch.{min|max|minimum|maximum}(ids, {torch.full_like(ids, 3)|ids.flip(1)|ids[:, :1].int()})",
    "i = torch.div(ids - 4, 3, rounding_mode={'floor'|'trunc'})",
    "i = {ids|ids.int()|mask|KEEP} {<|<=|>|>=|==|!=} {1|0.5|ids.shape[1] - 1|ids.flip(1)|mask|ids[:, :1].float()}",
    "i = torch.{logical_and|logical_or|logical_xor}({KEEP|ids}, {~KEEP|mask|torch.logical_not(ids)})",
    "i = {KEEP|~KEEP} {&|^|*|+} {True|False|KEEP|ids.new_ones((), dtype=torch.bool)|(torch.arange(ids.shape[1]) >= 0)}",
    "i = {KEEP|ids|ids.int()}.cumsum({1|-1|0}{||, dtype=torch.int32|, dtype=torch.float32})",
    "i = ids + {ids|KEEP}.{sum|amax|amin|any|all}({0|1|(0, 1)}, keepdim=True)",
    "i = ids * {ids.max()|ids.min()|KEEP.sum()|ids.any()|ids.argmax()|"
    "mask.flip(1).max(1, keepdim=True)[{0|1}]|(ids % 2).argmax(-1, keepdim=True)}",
    "i = torch.where(KEEP, {ids, 1|-1, ids|ids, torch.tensor(5)|ids.shape[0], ids|KEEP, ~KEEP|2, 7})",
    "i = {ids|KEEP|torch.ones_like(KEEP)|ids.new_full(ids.shape, 3)}.{tril|triu}({|1|-1|ids.shape[0] - 2})",
    "i = F.pad({ids|KEEP}, {(1, 0)|(0, 2)|(1, 1, 0, 1)}{|, value=1})[: ids.shape[0], : ids.shape[1]]",
    "i = {ids.clone()|torch.zeros_like(ids)|ids > 1}; "
    "i[{:, 0|0|-1, 1:|..., :2|:1, -1|:, 1:-1|KEEP|...}] = {1|ids[0, 0]}",
    "i = torch.ones_like(ids); i[:, 1:] = {ids[:, :-1]|ids[:1, 1:]|KEEP[0, 1:]|ids[:, :1] * 1.5}",
    "b = torch.arange(ids.shape[0])[:, None]; t = torch.arange(ids.shape[1]); "
    "i = {ids|KEEP}[{b, t|b, t + 0|b, t - 1|b * 0, t|b, t[None, :1]}].expand_as(ids)",
    "i = ids[:, {[-1, 0]|[0]|[0, 0, -1]}].sum(1, keepdim=True) + ids",
    "t = torch.arange({ids.shape[1]|2, ids.shape[1] + 2|ids.shape[1], 0, -1}{||, dtype=torch.int32}) {+|-} {0|2}; "
    "i = ids * (t {>=|<=} {0|1|ids.shape[1] - 1|t[-1:]})",
]
INTEGERS = [f"{entry}; X + i[..., None]" for entry in _INTEGERS]

FILLS = [
    "X {+|*|-} {torch.ones|torch.zeros|X.new_ones|X.new_zeros}({N|X.shape|*X.shape[-2:]|()}{||, dtype=torch.int64})",
    "X {+|*|/} {torch.full((N,), NUMBER)|torch.full_like(Y, NUMBER)|X.new_full((), X.shape[0])|torch.ones_like(Y)}",
    "X / torch.sqrt(torch.tensor({N|X.shape[0]|4.0}{|, dtype=torch.float32}) * {3|0.5})",
    "a = {torch.ones(N)|torch.zeros_like(X)|torch.full((2, N), 3)|torch.ones(N, N).tril()}{|.mul_(2)|.fill_(4)}; X",
    "X.masked_fill({torch.zeros(N)|torch.ones(N)|torch.ones(X.shape) * (Y > 0)}.bool(), NUMBER)",
    "torch.where(torch.ones(N, dtype=torch.bool){|.logical_not()}, {X, Y|X, 2.0|1.0, X})",
    "a = X * 2; a[{..., :1|:, -1|KEEP|X > 0|0, ..., 1:}] = {NUMBER|<<torch.tensor(2.0)>>}; a",
    "X + torch.arange({N|0, 2 * N, 2}, dtype=torch.float32)",
]

BRANCHES = [
    "X * 2 if {KEEP.all()|not KEEP.any()|KEEP.sum() == KEEP.numel()|ids[0, 0]|(ids.max() > 6).item()} else X",
    "X * 2 if {0 in ids|7 in ids[:, [-1, 0]]|torch.equal(ids, ids.flip(1))|mask[:1, :1]|x.mean() > 0} else X",
    "X * 2 if KEEP.all() else X * 3 if KEEP[:, 0].all() else X",
]

GROUPS = [
    Group(1, CASTS),
    Group(1.5, INTEGERS),
    Group(0.6, FILLS),
    Group(0.5, BRANCHES),
]
