"""The entries for convolutions, pools and activations. `operations.py` says how to write one."""

from tests.fuzz.operations import Group

_CURVE = (
    "{F.selu|F.mish|F.logsigmoid|F.hardtanh|<<nn.LeakyReLU({0.1|-2.0|0.0}, BOOL)>>|<<nn.ELU({1.0|0.3})>>"
    "|<<nn.CELU({1.0|2.5})>>|<<nn.Softplus({1.0|-3.0}, {20.0|90.0})>>|<<nn.PReLU()>>}"
)

CONVOLUTIONS = [
    "<<CONV(C, M, WINDOW, bias=BOOL)>>(X)",
    "<<CONV(C, C, WINDOW, groups=C)>>(X)",
    "<<CONV(C, {C|2 * C}, WINDOW, groups={2|C})>>(X)",
    "<<CONV(C, M, {2|3}, padding={1|'same'}, padding_mode={'zeros'|'reflect'|'circular'|'replicate'})>>(X)",
    "<<nn.Conv2d(C, M, {(1, 3)|(3, 2)}, stride={(2, 1)|1}, padding={(0, 1)|(2, 0)})>>(X)",
    "a = <<CONV(C, M, WINDOW)>>(X); ACTIVATION(<<BATCH_NORM(M)>>(a))",
    "a = F.relu(<<nn.Conv2d(C, M, 1)>>(X)); b = F.relu(<<nn.Conv2d(M, M, 3, padding=1)>>(a)); "
    "c = <<nn.Conv2d(M, M, 1)>>(b); <<nn.Conv2d(M, C, 1)>>(F.relu(c + a))",
    "a = F.pad(X, {(1, 1)|(2, 0)|(0, 1, 0, 1)|(1, 2, 2, 1)|(-1, 2)}{|||, value=1.0}); <<CONV(C, M, {1|3})>>(a)",
    "a = ACTIVATION(<<nn.Conv2d(C, M, 1)>>(X)); <<nn.Conv2d(M, C, 1)>>({F.max_pool2d|F.avg_pool2d}(a, 3, 2, 1))",
    "X * torch.sigmoid(<<nn.Conv2d(C, C, 1)>>(X.mean((2, 3), keepdim=True)))",
    "<<nn.Conv1d(N, M, 3, padding=1)>>(X.transpose(1, 2)).transpose(1, 2)",
    "<<{nn.ConvTranspose1d|nn.ConvTranspose2d}(C, M, 2, stride=2)>>(X)",
]

# A convolution's result is channels last, and can be written as its readers' codes.
_IMAGE = "a = ACTIVATION(<<nn.Conv2d(C, 2 * M, 1)>>(X.reshape(*X.shape[:3], -1))); "
_RESIZING = "{size={1|3|5|X.shape[2:]}|scale_factor={2|2.0|3|0.5|1.5|1.3|2.25}{||, recompute_scale_factor=True}}"
_MODE = (
    "{'nearest'|'nearest'|'nearest-exact'|'area'|{'linear'|'bilinear'|'bilinear'|'trilinear'|'bicubic'}, "
    "align_corners=BOOL}"
)
_RESIZED = f"F.interpolate(a, {_RESIZING}, mode={_MODE})"
_POOLED = (
    "{{F.max_pool1d|F.max_pool2d|F.max_pool3d}(a, WINDOW, ceil_mode=BOOL)"
    "|{F.avg_pool1d|F.avg_pool2d|F.avg_pool3d}(a, {2|3}, {1|2|None}, {0|1}, BOOL, BOOL)"
    "|{F.adaptive_avg_pool1d|F.adaptive_avg_pool2d|F.adaptive_max_pool1d|F.adaptive_max_pool2d}(a, {1|2|3|7})}"
)
_NORMALIZED = (
    "<<{nn.GroupNorm({1|2|2 * M}, 2 * M, EPS, BOOL)"
    "|{nn.InstanceNorm1d|nn.InstanceNorm2d}(2 * M, affine=BOOL, track_running_stats={False|False|True})}>>(a)"
)
_PADDED = "F.pad(a, {(1, 2)|(1, 0, 0, 1)}, {'constant'|'reflect'|'replicate'|'circular'})"


def _read(channels):
    return f"<<nn.Conv2d({channels} * M, M, {{1|3, padding=1}})>>"


IMAGES = [
    *(
        _IMAGE + f"b = {step}; {{b|{_read(2)}(b)|{_read(2)}(b)|{_read(2)}(ACTIVATION(b))}}"
        for step in (_RESIZED, _POOLED, _NORMALIZED, _PADDED)
    ),
    "a = {X|X[..., None]|<<CONV(C, M, 1)>>(X)}; " + _RESIZED,
    "a = {X|X[..., None]|<<CONV(C, M, 1)>>(X)}; " + _POOLED,
    "a = {F.instance_norm(X)|F.group_norm(X, {1|C}, eps=EPS)}; {a|ACTIVATION(a)|ACTIVATION(a + X)|a * Y}",
    _IMAGE + f"b, c = a.chunk(2, 1); d = c + ACTIVATION({_read(1)}(c)); "
    f"{_read(3)}(torch.cat({{[b, c, d]|[d, c, b]|[a, d]|[d, d, d]}}, 1))",
    _IMAGE + f"b = torch.cat([{{a|X.reshape(*X.shape[:3], -1)}}, {_read(2)}(a)], 1); "
    f"c = torch.cat([b, F.relu(a)], 1)[:, -3 * M :]; {_read(3)}(c){{|| + b[:, :M]}}",
    _IMAGE + f"b = torch.cat([a, {_read(2)}(a)], 1); c = {_read(3)}(F.relu(<<nn.BatchNorm2d(3 * M)>>(b))); "
    "d = {torch.cat([b, c], 1)|torch.cat([c, b], 1)}; "
    f"{_read(4)}({{<<nn.BatchNorm2d(4 * M)>>(d)|F.prelu(d, <<nn.Parameter(torch.randn(4 * M))>>)|F.silu(d + d)}})",
    _IMAGE + "c = a - a.mean({1|1|1|2}, keepdim=True); n = c / torch.sqrt(c.pow(2).mean(1, keepdim=True) + EPS); "
    f"w = <<nn.Parameter(torch.randn(2 * M))>>[:, None, None]; {_read(2)}({{n|w * n + w}})",
    _IMAGE + "w = (<<torch.rand(M)>> + 1).rsqrt().reshape(1, -1, 1, 1); "
    f"b = {_read(2)}(a) * w + (1 - w); F.relu(b{{|| + a[:, :M]}})",
    _IMAGE + f"b = {_read(2)}(a).flatten(2); c = {_read(2)}(F.max_pool2d(a, 2, ceil_mode=True)).flatten(2); "
    "d = torch.cat({[b, c]|[b, c, b]|[b, b * 2]}, {2|2|1}); {d|ACTIVATION(d)|ACTIVATION(d).mT.contiguous()}",
    _IMAGE + "b = F.max_pool2d(a, 3, 1, 1); c = {F.max_pool2d|F.avg_pool2d}(b, 3, 1, 1); "
    f"{_read(6)}(torch.cat([a, b, c], 1))",
    _IMAGE + "b = F.interpolate(F.max_pool2d(a, 2, ceil_mode=True), a.shape[2:]); c = torch.cat([b, a], 1); "
    "<<nn.Conv2d(4 * M, 4 * M, 3, padding=1, groups={1|4 * M})>>({c|c|c.cumsum(0)})",
    _IMAGE + "g = torch.sigmoid(<<nn.Conv2d(2 * M, 2 * M, 1)>>(a.mean((2, 3), keepdim=True))); "
    f"{_read(2)}({{a * g|g * a + a|F.relu(a * g + g)|a + g}})",
    _IMAGE + "b = <<nn.Linear(2 * M, 2 * M)>>(a.movedim(1, -1)) * <<nn.Parameter(torch.randn(2 * M))>>; "
    f"c = a + b.movedim(-1, 1); {_read(2)}(c) + {_read(2)}(c)",
]

POOLS = [
    "{F.max_pool1d|F.max_pool2d}(X, WINDOW, ceil_mode=BOOL)",
    "{F.avg_pool1d|F.avg_pool2d}(X, {2|3}, {1|2|None}, {0|1}{||, ceil_mode=True|, count_include_pad=False})",
    "F.avg_pool2d(X, 2, divisor_override=3)",
    "{F.adaptive_avg_pool1d|F.adaptive_avg_pool2d|F.adaptive_max_pool2d}(X, {1|1|2})",
    "X.{mean|sum}({DIM|DIM|(1, 2)|(0, -1)|(-2, -1)}, keepdim=BOOL)",
    "X {-|*|+} X.{mean|sum|amax|var|std}(DIM, keepdim=True)",
    "X {-|*} X.{mean|sum|max}()",
    "X.{softmax|softmax|log_softmax|cumsum}({-1|DIM})",
    "F.interpolate(X, scale_factor=2.0)",
]

ACTIVATIONS = [
    "ACTIVATION(X)",
    "F.gelu(X, approximate='tanh')",
    "a = torch.erf(X / math.sqrt(2.0)); 0.5 * X * (1.0 + a)",
    "a = X + 0.044715 * torch.pow(X, 3.0); b = torch.tanh(math.sqrt(2.0 / math.pi) * a); 0.5 * X * (1.0 + b)",
    "a = torch.sigmoid({1.702|1.702|1.7} * X); X * a",
    "{X * torch.sigmoid(X)|X / (1.0 + torch.exp(-X))|1.0 / (1.0 + torch.exp(-X))|2.0 * torch.sigmoid(2.0 * X) - 1.0}",
    "a = F.relu6(X + 3.0); {X * a / 6.0|a / 6.0}",
    "{X * (X > 0)|(X + X.abs()) / 2.0|torch.where(X > 0, X, 0.0)|torch.maximum(X, torch.zeros_like(X))}",
    "{F.leaky_relu(X, {0.01|TINY})|F.elu(X)|F.mish(X)|F.softplus(X{|, beta=1e7})|F.relu(X).square()|F.glu(X)}",
    _CURVE + "(X)",
    "a = {LINEAR(X)|<<CONV(C, M, 1)>>(X)|<<nn.LayerNorm(N)>>(X)|X + Y}; " + _CURVE + "(a)",
    "a = {X|<<CONV(C, C, 1)>>(X)|SQUARE(X)|<<BATCH_NORM(C)>>(X)}; F.prelu(a, <<nn.Parameter(torch.randn({1|C}))>>)",
    "a = F.softplus(X{||, 2.0|, threshold=3.0}); X * torch.tanh(a)",
    "X.{neg|abs|square|cos|sin|erf|exp|floor|sign}()",
    "(X.abs() + {1|EPS}).{sqrt|rsqrt|reciprocal|log}()",
    "a = X.masked_fill(MASK, LOWEST); {ACTIVATION(a)|F.silu(a)|F.gelu(a, approximate='tanh')}",
]

GROUPS = [
    Group(2, CONVOLUTIONS),
    Group(2, IMAGES),
    Group(1, POOLS),
    Group(2, ACTIVATIONS, near_misses=0.4),
]
