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

GROUPS = [
    Group(1, CASTS),
]
