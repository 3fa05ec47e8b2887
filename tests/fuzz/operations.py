"""What random modules are made of. To add an operation, add its line to a group below.

An entry is Python statements with `;` between them, and its last one is its result. In it:

    {a|b}      is a or b
    <<code>>   is made once, in `__init__`
    a to w     are the entry's own variables
    X, Y       are float tensors computed so far, whose shapes broadcast
    N, C       are the sizes of X's last axis and of its axis 1
    M, H, DIM  are a width, a number of heads, and an axis of X
    x, z, mask and ids are the module's inputs; the last two are [batch, tokens]

Any other word in capitals is one of the PHRASES. An entry need not suit every X: one that raises is drawn again.
"""

from typing import NamedTuple


class Group(NamedTuple):
    weight: float
    entries: list[str]
    near_misses: float = 0.1  # the share of its entries that get one small change


PHRASES = {
    "BOOL": "{True|False}",
    "EPS": "{1e-05|1e-05|1e-06|1e-12|0.001}",
    "TINY": "{1e-07|1e-09|1e-12|1e-20}",
    "NUMBER": "{2|0.5|-1.5|3|0.125|1|0|-1|1000.0|1e-06}",
    "LOWEST": "{-math.inf|torch.finfo(torch.float32).min|-1e9|-10000.0}",
    "LIMITED": "{clamp(-3, 3)|clamp(-3, 3)|clamp(-4, 4)|clamp(max=3)|clamp(-5, 5)}",
    "LINEAR": "<<nn.Linear(N, M, bias={True|True|False})>>",
    "SQUARE": "<<nn.Linear(N, N)>>",
    "GAIN": "<<nn.Parameter(torch.randn(N))>>",
    "ACTIVATION": "{F.relu|F.relu6|F.gelu|F.silu|torch.sigmoid|torch.tanh|F.hardswish|F.hardsigmoid}",
    "KEEP": "{mask.bool()|(mask != 0)|(mask == 1)|(ids > 0)|ids.to(torch.bool)|ids.bool()}",
    "WEIGHTS": "{mask|mask.float()|mask.to(X.dtype)|KEEP|KEEP.float()}",
    "MASK": "{KEEP[..., None]|~KEEP[..., None]|KEEP[:, None, :, None]|KEEP[:, None]|(Y > 0)|<<torch.randn(N) > 0>>}",
    "AFFINE": "{|| * GAIN| * GAIN + GAIN| * (1 + GAIN)| + GAIN}",
    "CENTRED": "c = X - X.mean(-1, keepdim=True)",
    "STANDARDIZED": "{CENTRED; s = c.pow(2).mean(-1, keepdim=True); n = c / {torch.sqrt(s + EPS)|(s + EPS).sqrt()}"
    "|CENTRED; s = X.var(-1, unbiased=False, keepdim=True); n = c * torch.rsqrt(s + EPS)}",
    "RMS": "s = {X.pow(2)|X.square()|(X * X)|(X ** 2)|X.float().pow(2)}.mean(-1, keepdim=True); "
    "n = {X * torch.rsqrt(s + EPS)|X / torch.sqrt(s + EPS)|(s + EPS).pow(-0.5) * X}",
    "HEADS": "{unflatten(-1, (H, -1)).transpose(1, 2)|view(*X.shape[:2], H, -1).permute(0, 2, 1, 3)}",
    # Keys and values must be as many: torch's attention does not check, and reads past the end.
    "QKV": "{q = SQUARE(X).HEADS; k = SQUARE(X).HEADS; v = SQUARE(X).HEADS"
    "|a, b, c = <<nn.Linear(N, 3 * N)>>(X).chunk(3, -1); q = a.HEADS; k = b.HEADS; v = c.HEADS"
    "|q = SQUARE(X).HEADS; k = SQUARE(z).unflatten(-1, (H, -1)).transpose(1, 2); v = k * 2"
    "|q = SQUARE(X); k = {X|Y.expand_as(X)}; v = {X|SQUARE(X)}}",
    "KEYS": "{KEEP[:, None, None, :]|KEEP[:, None, None, :]|KEEP[:, None]|KEEP[:, None, :, None]"
    "|(KEEP[:, None, None, :] & CAUSAL)|CAUSAL}",
    "CAUSAL": "{torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril()"
    "|(torch.arange(q.shape[-2])[:, None] >= torch.arange(k.shape[-2]))"
    "|((torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])).abs() < 2)"
    "|<<torch.ones(40, 40).tril().bool()>>[: q.shape[-2], : k.shape[-2]]}",
    "BIAS": "{(1.0 - KEYS.float()) * {-10000.0|torch.finfo(torch.float32).min}|torch.where(KEYS, 0.0, LOWEST)"
    "|<<torch.randn(40, 40)>>[: q.shape[-2], : k.shape[-2]]}",
    "SCORES": "{q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])|torch.matmul(q * 0.25, k.mT)|(q @ k.mT) * -0.5"
    "|torch.einsum('bhqd,bhkd->bhqk', q, k) * 0.3|torch.bmm(q, k.mT)}",
    "HIDDEN": "{s.masked_fill(~KEYS, {LOWEST|LOWEST|0.0|-5.0})|s + BIAS|BIAS + s|torch.where(KEYS, s, LOWEST)}",
    "ATTENDED": "{p @ v|torch.matmul(p, v)|torch.einsum('bhqk,bhkd->bhqd', p, v)|F.dropout(p, 0.1, False) @ v}",
    "MERGED": "{o|o.transpose(1, 2).flatten(2)|o.transpose(1, 2).contiguous().view(*X.shape[:2], -1)}",
    "ANGLES": "t = torch.arange(r.shape[-2])[:, None] * <<torch.rand(64)>>[: r.shape[-1] // 2]; "
    "w = {torch.cat([t, t], -1)|torch.cat([t, t], -1)|torch.cat([t, -t], -1)}",
    # A window of 1 gets a stride or padding, and not both: torch's own convolution can crash on that.
    "WINDOW": "{1, {stride=2|padding=1|stride=1}|WIDER|WIDER|WIDER}",
    "WIDER": "{3|3|2}, stride={1|1|2}, padding={0|1|1}, dilation={1|1|1|2}",
    "CONV": "{nn.Conv1d|nn.Conv2d|nn.Conv3d}",
    "BATCH_NORM": "{nn.BatchNorm1d|nn.BatchNorm2d}",
    "PART": "{X[..., :2]|X[:, 0]|X[0]|X[..., ::2]|X[:, 1:]|X.transpose(0, -1)|X.view(-1)|X.detach()|X.chunk(2, -1)[0]}",
    "COPY": "{clone()|contiguous()|contiguous()|float()|detach()|to(torch.float32, copy=True)|flatten()|mul(1)}",
}

LAYERS = [
    "LINEAR(X)",
    "ACTIVATION(LINEAR(X))",
    "{X|Y} {+|*|-} SQUARE(X)",
    "a = SQUARE(X); ACTIVATION(a {+|*} {X|Y|GAIN})",
    "a = ACTIVATION(LINEAR(X)) * LINEAR(X); <<nn.Linear(M, N)>>(a)",
    "<<nn.Sequential(nn.Linear(N, M), {nn.ReLU()|nn.GELU()|nn.ReLU(inplace=True)|nn.Dropout()}, nn.Linear(M, N))>>(X)",
    "a, b = <<nn.Linear(N, 32)>>(X).chunk(2, -1); <<nn.Linear(16, N)>>({ACTIVATION(a) * b|b * ACTIVATION(a)|a - b})",
    "f = SQUARE; f(f(X))",
    "f = SQUARE; f(X) + F.linear(X, f.weight, f.bias)",
    "X + <<nn.Embedding(8, N)>>({ids|ids.int()|ids[:, :1]|ids.flip(1)|(ids + 1) % 8|mask.long().cumsum(-1) % 8})",
    "X + <<nn.Embedding(40, N)>>(torch.arange(X.shape[-2]))",
    "LINEAR(<<nn.Embedding(8, N, padding_idx=0)>>(ids))",
]

CLAMPS = [
    "{X.clamp(min=0)|X.clamp(0, 6)|X.clamp_min(0.0)|F.hardtanh(X, 0.0, 6.0)|X.clip(0, {1e5|1e10})|F.hardtanh(X)}",
    "X.{clamp(min=TINY)|clamp_min(TINY)|clamp(TINY, 6)|clamp(min=-TINY)|clamp(0, 6.00001)}",
    "X.softmax(-1).clamp(min=TINY).log()",
    "{X.LIMITED|X.clamp(min=Y)|X.clamp(6, 0)|torch.minimum(X, Y)|torch.nan_to_num(X)}",
]

NORMS = [
    "<<{nn.LayerNorm(N, eps=EPS, bias=BOOL)|nn.RMSNorm(N{|, eps=EPS})}>>(X)",
    "{F.layer_norm|F.rms_norm}(X, {(N,)|X.shape[-1:]|X.shape[-2:]}, eps=EPS)AFFINE",
    "LINEAR(<<nn.LayerNorm(N)>>(X + Y))",
    "STANDARDIZED; (n)AFFINE",
    "RMS; (n)AFFINE",
    "RMS; {n.type_as(X)|LINEAR(n)|ACTIVATION(n)|n * Y}",
    "STANDARDIZED; n.LIMITED",
    "RMS; n.LIMITED",
    "CENTRED; c / {(X.std(-1, keepdim=True) + EPS)|torch.sqrt(X.var(-1, keepdim=True) + EPS)}",
    "s = X.square().mean(-1, keepdim=True); X / {(s.sqrt() + EPS)|s.clamp(min=EPS).sqrt()|s.sqrt()}",
    "c = X - X.mean(1, keepdim=True); c / torch.sqrt(c.pow(2).mean(1, keepdim=True) + EPS)",
    "<<BATCH_NORM(C, eps=EPS, affine=BOOL)>>(X)",
    "{F.normalize(X, dim=DIM)|<<nn.GroupNorm({1|2}, C)>>(X)}",
]

ATTENTION = [
    "QKV; o = F.scaled_dot_product_attention(q, k, v{|, is_causal=True|, scale=0.7}); MERGED",
    "QKV; m = {KEYS|BIAS}; o = F.scaled_dot_product_attention(q, k, v, {m|attn_mask=m}); MERGED",
    "QKV; s = SCORES; p = s.softmax(-1); o = ATTENDED; MERGED",
    "QKV; s = SCORES; s = HIDDEN; p = F.softmax(s, dim=-1{|, dtype=torch.float32}); o = ATTENDED; MERGED",
    "QKV; s = SCORES; s = HIDDEN; s = {HIDDEN|s * 0.5|torch.tanh(s / 5.0) * 5.0}; p = s.softmax(-1); o = ATTENDED; o",
    "QKV; a = q.flatten(0, 1); b = k.flatten(0, 1).mT; s = a @ (b / 2.0){| + ((a * a) @ b / 3.0 + 0)}; "
    "s = s.unflatten(0, q.shape[:2]); s = HIDDEN; p = s.softmax(-1).flatten(0, 1); "
    "o = (p @ v.flatten(0, 1)).unflatten(0, q.shape[:2]); MERGED",
    "QKV; e = (q @ <<torch.randn(40, 40)>>[: q.shape[-1]]); i = torch.arange(k.shape[-2]).expand(*q.shape[:-1], -1); "
    "s = SCORES; s = s + (e.gather(-1, i) * 0.5 + {BIAS|(k @ q.mT).mT / 2.0}); p = s.softmax(-1); o = ATTENDED; MERGED",
    "QKV; s = SCORES; s = s[:, None] + {BIAS[..., None, :, :, :]|1.0}; s[:, 0].softmax(-1) @ v",
    "QKV; o = F.scaled_dot_product_attention(q, k[:, :{1|2}], v[:, :{1|2}], is_causal=BOOL, enable_gqa=True); MERGED",
    "QKV; g = k[:, :2, None].expand(-1, -1, H // 2, -1, -1).flatten(1, 2); "
    "h = {v[:, :2, None].expand(-1, -1, H // 2, -1, -1).flatten(1, 2)|v[:, :2].repeat(1, H // 2, 1, 1)|v}; "
    "o = F.scaled_dot_product_attention(q, g, h); MERGED",
    "QKV; g = torch.cat([k, v], -2); o = F.scaled_dot_product_attention(q, g, g{|, is_causal=True}); MERGED",
    "QKV; o = F.scaled_dot_product_attention(q, k, v, KEYS); a = X + SQUARE(o.transpose(1, 2).flatten(2)); "
    "b = <<nn.LayerNorm(N)>>(a); {b[:, 0]|b[:, -1]|(b * WEIGHTS[..., None]).sum(1)}",
    "<<nn.MultiheadAttention(N, H, batch_first=True)>>(X, X, X, {None|~KEEP}, need_weights=BOOL)[0]",
    "<<nn.TransformerEncoderLayer(N, H, M, batch_first=True, norm_first=BOOL)>>(X, None, {None|~KEEP})",
]

ROTATIONS = [
    "r = {X|SQUARE(X).HEADS}; ANGLES; a, b = r.chunk(2, -1); h = torch.cat([-b, a], -1); r * w.cos() + h * w.sin()",
    "h = torch.cat((-X[..., N // 2 :], X[..., : N // 2]), dim=-1); {X * Y + h * GAIN|h * Y + X * Y|Y * X + Y * h}",
    "a, b = X.chunk(2, -1); h = torch.cat({[b, -a]|[-a, b]|[b, a]|[-b, -a]}, -1); X * GAIN + h * Y",
    "h = torch.stack((-X[..., 1::2], X[..., ::2]), -1).flatten(-2); X * GAIN + h * GAIN",
]

ARITHMETIC = [
    "X {+|-|*} {Y|Y|GAIN|NUMBER}",
    "{NUMBER|GAIN} {+|-|*} X",
    "{X|NUMBER} / {(Y.abs() + 0.5)|Y|GAIN}",
    "X {/|*|+} {3|X.shape[DIM]|X.size(0) ** 0.5|X.numel()|<<torch.tensor(1.5)>>|torch.tensor(2.0)}",
    "{torch.add|torch.sub|torch.rsub}(X, Y, alpha=NUMBER)",
    "{torch.div(X, 0.3, rounding_mode='floor')|X % 2|X ** 2|torch.addcmul(X, X, Y)|torch.lerp(X, Y, 0.25)}",
    "{X @ <<torch.randn(N, M)>>|X @ Y.mT|torch.einsum('...i,...i->...', X, Y)}",
    "torch.{cat|cat|stack}([X, {X|Y|-X|X[:, :0]|Y, X}], DIM)",
    "torch.cat([<<torch.randn(1, 1, N)>>.expand(X.shape[0], -1, -1), X], 1)",
    "F.pad(X, {(1, 2)|(0, 0)|(0, 0, 1, 0)|(-1, 1)}{||, value=2.0|, mode='replicate'})",
    "X.{roll(1, DIM)|flip(DIM)|tril()|repeat_interleave(2, DIM)|sort(DIM).values|index_select(-1, torch.arange(2))}",
]

FUNCTIONS = [
    "X.{floor|ceil|round|trunc|sign|exp|erf|sin|cos|neg}()",
    "(X.abs() + {1|EPS}).{log|log1p|sqrt|rsqrt|reciprocal}()",
    "{X ** {2|3|4|0}|X.abs() ** {0.5|1.5|Y.LIMITED}|(X.abs() + 1) ** {-1|-2|-0.5}|2 ** X.LIMITED}",
    "{torch.maximum(X, Y)|X.minimum(GAIN)|torch.max(X, Y)|X.clamp(Y, Y + 1)|X.clamp(max=Y)|X.clamp_max(0.5)}",
]

COPIES = [
    "X.{roll({1|-2|7|X.shape[1] // 2}, DIM)|roll((1, -1), (0, -1))|roll((2, 1), (1, 1))|roll(3)}",
    "X.{flip(DIM)|flip(0, -1)|flip([-1, -2])|mT.flip(-1)}",
    "X.{repeat(2, *[1] * X.dim())|repeat(*[1] * (X.dim() - 1), 2)|tile((2, 1))|repeat_interleave(2{|, DIM})}",
    "X * <<torch.randn(1, N)>>.repeat(X.shape[-2], 1)",
    "torch.stack([X, {-X|Y.expand_as(X)|X, X}], {DIM|-1}){|.flatten(-2)}",
    "{F.pixel_shuffle|F.pixel_unshuffle}({X|<<nn.Conv2d(C, 8, 1)>>(X)}, 2)",
    "F.pad(X, {(1, 2)|(0, 1, 1, 0)|(-1, 2)|(1, -1, -1, 1)}{|, value=-1.5|, 'reflect'|, 'replicate'})",
    "F.pad(X, {(1, 2)|(0, 1, 1, 0)}, 'circular')",  # where it also crops, torch can leave values unset
    "a = X.unflatten(-1, (2, -1)).unflatten(1, (-1, {1|2})).unflatten(0, (1, -1)); "
    "b = a.transpose({1, -1|2, -2|2, 4}).contiguous(); {b|b + 1|X - b.view(X.shape)|LINEAR(b.reshape(X.shape))}",
    "a = <<nn.LayerNorm(N)>>(X).{roll(1, 1)|flip(1)|flip(-1)|roll(1, -1)|transpose(0, 1).contiguous()}; LINEAR(a)",
]

GATHERS = [
    "i = ids % X.shape[1]; X[{:, i[0]|:, i|:, i - X.shape[1]|torch.arange(X.shape[0])[:, None], i|:, i[0], ..., 1:}]",
    "i = ids[0] % N; {X[..., i]|X[0, ..., i]|X[i * 0, ..., i]|X[None, ..., i.int()]|X.index_select(-1, i)}",
    "X.index_select({0|1}, ids[:, 0] * 0)",
    "i = (ids[:, :, None] + torch.arange(3)) % X.shape[{1|-1}]; {X|X @ <<torch.randn(N, N)>>}.gather({1|-1}, i)",
    "X + <<torch.randn(9, N)>>[{ids|<<torch.tensor([3])>>|ids - 8}]",
    "X * {ids|KEEP}.gather(1, ids % ids.shape[1])[..., None]",
]

PRODUCTS = [
    "{X @ X.mT|X.mT @ Y.expand_as(X)|X @ GAIN|GAIN @ X.mT|X[..., ::2] @ X[..., ::2].mT|X[:, None] @ X.mT}",
    "F.linear(X, <<torch.randn(M, N)>>{|, <<torch.randn(M)>>})",
    "torch.baddbmm({X|GAIN}, X @ X.mT, X{|, beta=0|, beta=0.5, alpha=-2})",
    "torch.einsum({'bij,bik->bjk'|'bij,bkj->kbi'|'bij,bij->b'|'bij,cij'|'...j,...k->...jk'|'bij,bkl->il'}, X, Y)",
    "torch.einsum('...i,ij,j->...j', X, <<torch.randn(N, N)>>, GAIN)",
]

REDUCTIONS = [
    "X.{sum|mean|amax|amin|var|std}({DIM|(0, -1)|(1, 2)|None}, keepdim=BOOL)",
    "X.{max|min}(DIM, keepdim=BOOL){.values|[0]}",
    "X * {X|SQUARE(X)}.round().{argmax(DIM, True)|argmin(DIM, True)|max(DIM, True).indices|argmax()}",
    "{X.norm(dim=DIM)|X.norm({1|3|math.inf}, DIM, True)|torch.linalg.vector_norm(X, dim=(0, 1))|torch.norm(X)}",
    "F.normalize(X, {2|1}, DIM)",
    "{X|X.mT|X.masked_fill(MASK, LOWEST)}.{softmax|log_softmax}(DIM)",
]

# What no input's values reach is kept between calls.
CONSTANTS = [
    "X + {SQUARE(GAIN)|<<nn.LayerNorm(N)>>(GAIN).exp()|(GAIN * GAIN).cumsum(0)|F.normalize(GAIN, dim=0)}",
    "f = SQUARE; f(X) @ f(<<nn.Embedding(6, N)>>.weight).mT",
    "X @ <<torch.randn(2, N, M)>>.repeat(X.shape[0], 1, 1)[: X.shape[0]]",
    "X.repeat_interleave(2, 0) @ <<torch.randn(2, N, M)>>.repeat(X.shape[0], 1, 1)",
    "X * (torch.arange(X.shape[-2])[:, None] * <<torch.rand(40000)>>).sin()[:, :N]",
]

# These take values from near 1, where layers and norms leave them, to where formulas that are alike differ.
EXTREMES = [
    "X * {1e-06|1e-12|30.0|10000.0|100000000.0}",
    "X * <<torch.ones(N).index_fill(0, torch.tensor(N // 2), 100.0)>>",
    "X ** {3|5}",
]

MASKS = [
    "X.masked_fill(MASK, {0|0.0|NUMBER|LOWEST|<<torch.tensor(2.0)>>})",
    "torch.where(MASK, {X, Y|X, NUMBER|NUMBER, X})",
    "{X * WEIGHTS[..., None]|WEIGHTS.unsqueeze(-1) * SQUARE(X)|X * MASK}",
    "m = WEIGHTS.unsqueeze(-1){|.expand(X.size())}.float(); (SQUARE(X) * m).sum(1) / m.sum(1).clamp(min={TINY|1})",
    "SQUARE(X).masked_fill(~KEEP[..., None], {0.0|LOWEST}).{sum|mean|amax}(1)",
    "LINEAR(X)[{:, 0|:, -1|:, 1:3|:, :1|0|torch.arange(X.shape[0]), (mask.long().sum(1) - 1).clamp(min=0)}]",
    "X.gather(1, (ids % X.shape[1])[..., None].expand(-1, -1, N))",
    "X {+|*} ({(ids - 3) // 2|(ids - 3) % 3|ids / 2|ids.cumsum(1)|1 - mask.long()|ids.clamp(1, 2)|-ids})[..., None]",
    "X {+|*} ({KEEP & KEEP|KEEP ^ KEEP|KEEP + KEEP|KEEP.any(1, keepdim=True)|KEEP.all(1, keepdim=True)})[..., None]",
    "X + torch.arange({X.shape[-2]|1, X.shape[-2] + 1|0, 2 * X.shape[-2], 2|X.shape[-2], 0, -1})[:, None]",
]

PERMUTATIONS = [
    "X.transpose({0, 1|0, 1|1, 2|-2, -3|-1, -2|0, -1})",
    "X.permute({1, 0, 2|2, 0, 1|0, 2, 3, 1|0, 3, 1, 2|0, 2, 1, 3|2, 0, 1, 3})",
    "X.unflatten(-1, (H, -1)).transpose(1, -2)",
]

VIEWS = [
    *PERMUTATIONS,
    "X.{mT|t()|movedim(DIM, 0)|movedim(1, -1)|swapaxes(0, DIM)}",
    "X.{reshape|view}({-1, N|X.shape[0], -1|*X.shape[:-1], 2, -1|X.shape[0] * X.shape[1], -1|-1, 1, N})",
    "X.{flatten(1)|flatten(0, 1)|flatten(-2)|unflatten(DIM, (1, -1))|reshape_as(Y)|mT.reshape(X.shape)}",
    "X.{unsqueeze(DIM)|squeeze(DIM)|squeeze()|select(DIM, {0|-1})|narrow(DIM, 0, 1)}",
    "X[{..., ::2|..., 1:|..., :-1|:, 1:|:, ::2|:, -2:|:, :3|:, 1::3|:, None|1:|:1|-1|..., 0|..., [1, 0]|:, :100}]",
    "{X[:, :1].expand_as(X)|X[..., :1].expand_as(X)|X[None].expand(2, *X.shape)|X.broadcast_to(Y.shape)}",
    "{a, b = X.chunk(2, DIM)|a, b = X.split([1, X.shape[DIM] - 1], DIM)|a, b = X.split(2, DIM)[:2]}; {a|b|a * b}",
    "X.unbind(DIM)[{0|-1}]",
    "X.{COPY|contiguous(memory_format=torch.channels_last)|cpu()}",
    "F.{dropout|dropout1d|alpha_dropout}(X, {0.5, False|0.0, True})",
]

WRITES = [
    "PART.{clamp_(-3, 3)|mul_(2)|add_(1)|zero_()|relu_()|fill_(0.5)}; X",
    "a = SQUARE(X); a[{..., :2|:, 0|0|..., 1::2}].{clamp_(-3, 3)|mul_(2)|sigmoid_()|nan_to_num_()}; a",
    "X[{..., :2|:, 0|:1|MASK.expand_as(X)}] {=|*=|+=} NUMBER; X",
    "a = PART; X.{mul_(2)|clamp_(-3, 3)|add_(Y)}; a + 1",
    "a = X.COPY; {a|X}.{mul_(2)|relu_()|clamp_(-3, 3)}; a.sum(-1) + X.sum()",
    "a = SQUARE(X); a {+=|*=|-=|/=} {Y|2|GAIN}; a",
    "a = X + 1; b = a * 2; a.{neg_()|masked_fill_(MASK, 0)|copy_(Y)|tanh_()}; (X + 1) * a + b",
    "{F.relu|F.silu|F.hardswish|F.relu6}(X, inplace=True)",
    "a = {torch.zeros_like(X)|X.new_ones(X.shape)}; {a[:, :1] = X[:, :1]|a += X|torch.mul(X, 2, out=a)}; a",
    "a = X * 2; a.{transpose_(0, 1)|unsqueeze_(0)|squeeze_(0)}; a",
]

# Each of these leaves a value that nothing reads, which is then one of the module's outputs.
WHOLE_AND_PART = [
    "a = PART.COPY; b = X[...]; X",
    "a = X.{select(1, 0)|select(DIM, -1)|narrow(1, 0, 1)|transpose(0, 1)}.contiguous(); b = X[...]; X",
]
ALIASES = [
    *WHOLE_AND_PART,
    "a = SQUARE(X); b = a[{:, 0|..., :2|:, -1}].{contiguous()|contiguous()|reshape(-1)}; c = a[...]; X",
    "a = X {+ 1|* 2}; b = X {+ 1|* 2}; X",
    "f = LINEAR; a = f(X); b = f(X); X",
    "a = {GAIN|<<torch.randn(N)>>|torch.ones(N)|x|mask}{|.COPY|.expand(2, -1).contiguous()}; X",
    "a = X[..., :1].expand_as(X){|.COPY}; X",
    "a = X.mean(-1) * {1e-06|10000.0}; X",
]

# What these compute depends on a size or a layout, and on no value of the tensor that has it.
SIZES = [
    "X * 2 if {(mask == 0)|(ids > 1)}.{nonzero().numel()|nonzero().shape[0]|argwhere().size(0)} > 0 else X",
    "X / (1 + {KEEP|(mask == 0)}.{nonzero()|argwhere()|nonzero(as_tuple=True)[0]}.{numel()|size(0)})",
    "X * {ids.unique().numel()|len(mask.nonzero())|ids[KEEP].shape[0]|torch.where(KEEP)[0].numel()}",
    "X + {X.roll(1, 0)|X.repeat_interleave(2, 0)|F.interpolate(X, scale_factor=1.5)|X.diff(dim=1)}.shape[{0|1|-1}]",
    "X + 1 if {X.shape[0] == 1|X.shape[1] > 4|X.size(1) % 2|X.shape[0] == X.shape[1]|X.squeeze().dim() < 3} else X - 1",
    "X + 1 if {X|x}.{is_contiguous()|stride(-1) == 1|is_contiguous(memory_format=torch.channels_last)} else X - 1",
    "X * 2 if {mask.all()|KEEP.any()|(ids > 1).any()|torch.equal(mask, mask.flip(1))|X.sum() > 0} else X",
    "X * {int(ids.max())|ids.sum().item()|sum(ids[0].tolist())|len(X)|min(X.shape[1], 4)|max(X.shape) // 2}",
    "X[:, : {X.shape[1] // 2 + 1|int(mask.sum(1).max().clamp(min=1))|ids.shape[0]}]",
    "sum(X[:, i] for i in range(X.shape[1]))",
]

GROUPS = [
    Group(3, LAYERS),
    Group(1, CLAMPS),
    Group(3, NORMS, near_misses=0.3),
    Group(2, ATTENTION, near_misses=0.3),
    Group(0.6, ROTATIONS, near_misses=0.3),
    Group(1.5, ARITHMETIC),
    Group(0.5, FUNCTIONS),
    Group(1, COPIES),
    Group(0.7, GATHERS),
    Group(0.7, PRODUCTS),
    Group(0.7, REDUCTIONS),
    Group(0.3, CONSTANTS),
    Group(0.3, EXTREMES),
    Group(1.5, MASKS),
    Group(2, VIEWS),
    Group(1.2, WRITES),
    Group(1, ALIASES),
    Group(1.2, SIZES),
]

# A near miss puts one of these around a statement's value, or makes one of the replacements in it.
NEARLY_NOTHING = [
    "(VALUE).LIMITED",
    "(VALUE).clamp({min=TINY|max=10000.0|-1e10, 1e10})",
    "(VALUE) {+ 1e-07|* 1.001|+ 0|* 1}",
    "(VALUE).{half().float()|abs()|relu()|mT.contiguous().mT|flip(0)}",
]
REPLACEMENTS = {
    r"\d\.\d+": r"(\g<0> * {1.001|1.01|-1})",
    r"\(-1\b": "({-2|0|1}",
    r"dim=-1": "dim=-2",
    r" \+ ": " - ",
    r" - ": " + ",
    r" \* ": " {/|+} ",
    r" / ": " * ",
    r"\.mean\(": ".{sum|amax}(",
    r"keepdim=True": "keepdim=False",
    r"pow\(2\)": "{abs()|pow(4)}",
    r"\bX\b": "{Y.expand_as(X)|X.flip(-1)|X.detach()}",
}
