"""The entries for recurrent layers. `operations.py` says how to write one."""

from tests.fuzz.operations import Group

_OPTIONS = "{1|2}, bias=BOOL, batch_first=BOOL, bidirectional=BOOL"

RECURRENT = [
    f"<<{{nn.LSTM|nn.GRU}}(N, M, {_OPTIONS})>>(X)[0]",
    f"<<nn.LSTM(N, M + 1, {_OPTIONS}, proj_size={{0|1}})>>(X){{[0][:, -1]|[1][0]|[1][1]|[1][0][-1]}}",
    f"f = <<{{nn.LSTM|nn.GRU}}(N, M, {_OPTIONS})>>; f(X, {{|hx=}}f(X)[1])[0]",
]

GROUPS = [Group(0.3, RECURRENT)]
