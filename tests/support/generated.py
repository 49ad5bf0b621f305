"""Small seeded models that mix ordinary layers with all that an export or a batcher can get wrong.

Each takes `x` of shape [rows, steps, 4]. A block is a few lines of `forward` that change `h`, and it names the
lengths and values that wake it. The samples have none of those, and the holdout has them all.
"""

import random
import textwrap
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Block:
    code: str
    setup: str = ""
    lengths: tuple = ()
    values: tuple = ()
    is_state: bool = False


def layer(rng, n):
    return rng.choice(
        [
            Block(f"h = self.l{n}(h).{rng.choice(['tanh', 'relu', 'sigmoid'])}()", f"self.l{n} = nn.Linear(4, 4)"),
            Block(f"h = h + F.gelu(self.l{n}(h))", f"self.l{n} = nn.Linear(4, 4)"),
            Block(f"h = self.l{n}(h)", f"self.l{n} = nn.LayerNorm(4)"),
            Block(f"h = self.l{n}(h.transpose(1, 2)).transpose(1, 2)", f"self.l{n} = nn.Conv1d(4, 4, 3, padding=1)"),
            Block(f"h = self.l{n}(h.transpose(1, 2)).transpose(1, 2)", f"self.l{n} = nn.Conv1d(4, 4, 3, 2, 1)"),
            Block(f"h = self.l{n}(h)[0]", f"self.l{n} = nn.GRU(4, 4, batch_first=True)"),
            Block("h = h + (h.tanh() @ h.tanh().transpose(1, 2)).softmax(-1) @ h"),
        ]
    )


def size_decision(rng, _):
    far, block = rng.randint(41, 700), rng.choice([7, 16, 48, 64, 100])
    around = (far - 1, far, far + 1, 2 * far - 1, 2 * far, 2 * far + 3)
    multiples = tuple(block * times + step for times in (1, 2, 4, 6) for step in (0, 1))
    steps = rng.choice(["h.shape[1]", "h.size(1)", "len(h[0])", "x.shape[1]", "int(h.shape[1])"])
    return rng.choice(
        [
            Block(f"if {steps} > {far}:\n    h = h * 0.5", lengths=around),
            Block(f"if {steps} == {far}:\n    h = h + 1.0", lengths=around),
            Block(f"if {steps} >= {far}:\n    h = h[:, -{far // 2} :]", lengths=around),
            Block(f"h = h[:, -{far} :]", lengths=around),
            Block(f"h = h[:, : min({steps}, {far})]", lengths=around),
            Block(f"if {steps} > {far}:\n    h = h.clamp(-20.0, 20.0)", lengths=around, values=(300.0,)),
            Block(f"if {steps} % {block}:\n    h = F.pad(h, (0, 0, 0, {block} - h.shape[1] % {block}))", "", multiples),
            Block(f"if {steps} % {block} == 0:\n    h = -h", lengths=multiples),
            Block(f"if {steps} == 0:\n    h = torch.ones(h.shape[0], 1, 4)", lengths=(0,)),
            Block(f"if h.numel() > {8 * far}:\n    h = h.flip(2)", lengths=around),
            Block(f"if {rng.choice(['len(h)', 'h.shape[0]'])} > {rng.randint(5, 40)}:\n    h = h * 2.0"),
            Block("if h.shape[0] == h.shape[1]:\n    h = h + 0.5", lengths=(1, 2, 5, 8)),
            Block(f"h = h * math.ceil({steps} / {far})", lengths=around),
            Block(f"h = h * (2.0 if {steps} // {block} == 3 else 1.0)", lengths=(3 * block, 6 * block + 1)),
            Block("h = h + F.adaptive_avg_pool1d(h.transpose(1, 2), 3).sum(2)[:, None]", lengths=(3, 6, 50)),
        ]
    )


def value_decision(rng, n):
    code, limit = float(rng.choice([-1, 1]) * rng.randint(50, 9999)), float(rng.randint(20, 5000))
    codes = f"self.register_buffer('c{n}', torch.tensor([{code}, {code + 7}]))"
    caught = "try:\n    if {}:\n        raise ValueError('odd')\nexcept ValueError:\n    h = {}"
    return rng.choice(
        [
            Block(f"h = torch.where(h == {code}, torch.zeros_like(h), h)", values=(code,)),
            Block(f"if (h == {code}).any():\n    h = h.masked_fill(h == {code}, 0.0)", values=(code,)),
            Block(f"if torch.isin(h, self.c{n}).any():\n    h = h * ~torch.isin(h, self.c{n})", codes, (), (code + 7,)),
            Block(f"if h.abs().max().item() > {limit}:\n    h = h.clamp(-{limit}, {limit})", values=(3 * limit,)),
            Block(f"if h.data.max() > {limit}:\n    h = h.clamp(max={limit})", values=(3 * limit,)),
            Block(caught.format(f"(h > {limit}).any()", f"h.clamp(max={limit})"), values=(3 * limit,)),
            Block(f"if h.shape[1] > 60 and (h == {code}).any():\n    h = h * (h != {code})", "", (61, 130), (code,)),
            Block(f"assert h.abs().sum() < 1e30\nh = h.clamp(-{limit}, {limit})", values=(3 * limit,)),
            Block("keep = h[:, :, 0].sum(1) > 0\nh = h.clone()\nh[keep] = h[keep] * 2.0"),
        ]
    )


def loop(rng, _):
    chunk = rng.choice([32, 50, 64, 256])
    lengths = (chunk, chunk + 1, 2 * chunk + 5, 4 * chunk + 2)
    spans = f"h[:, s : s + {chunk}].cumsum(1).tanh() for s in range(0, h.shape[1], {chunk})"
    return rng.choice(
        [
            Block(f"h = torch.cat([{spans}], 1)", lengths=lengths),
            Block(f"h = torch.cat([p - p.mean(1, keepdim=True) + 1.0 for p in h.split({chunk}, 1)], 1)", "", lengths),
            Block(f"while h.shape[1] > {chunk}:\n    h = h[:, ::2]", lengths=lengths),
            Block("h = torch.stack([row * 0.5 + row.mean() for row in h])"),
            Block("for _ in range(3):\n    h = h + 0.1 * h.sin()"),
            Block("while bool((h.abs() > 30).any()):\n    h = torch.where(h.abs() > 30, h / 2, h)", values=(900.0,)),
        ]
    )


def write_in_place(rng, _):
    return rng.choice(
        [
            Block("h.mul_(0.5)"),
            Block("h[:, :, 0] = 1.0"),
            Block("first = h[:, :1]\nfirst += 1.0"),
            Block("h[h < -1.0] = 0.0"),
            Block("out = torch.zeros_like(h)\nout[:, 1:] = h[:, :-1]\nh = out + h"),
            Block("h.transpose(1, 2)[:, 1].neg_()"),
        ]
    )


def coupled_rows(rng, n):
    code, limit, far = float(rng.randint(50, 9999)), float(rng.randint(20, 5000)), rng.randint(41, 300)
    codes = f"self.register_buffer('c{n}', torch.tensor([-{code}, {code}]))"
    band = f"(h > {limit}) & (h < {limit + 1})"
    return rng.choice(
        [
            Block("h = h - h.mean(0)"),
            Block(f"h = torch.where(torch.isin(h, self.c{n}), h.amin(0), h)", codes, values=(code,)),
            Block(f"h = h / (h.abs().max() / {limit}).clamp(min=1.0)", values=(3 * limit,)),
            Block(f"h = torch.where((h - {code}).abs() < 0.01, h.amin(0), h)", values=(code,)),
            Block(f"if ({band}).any():\n    h = h * 0.5", values=(limit + 0.5,)),
            Block(f"if h.shape[1] > {far}:\n    h = h + h.roll(1, 0)", lengths=(far + 1, 2 * far + 2)),
            Block(f"h = h + (h == {code}).sum()", values=(code,)),
        ]
    )


def memory(rng, n):
    far, late, limit = rng.randint(41, 400), rng.choice([3000, 50_000]), float(rng.randint(20, 5000))
    name, lengths = f"self.m{n}", (far + 9, 2 * far + 9)
    table = f"if h.shape[1] > len({name}):\n    {name} = torch.arange(h.shape[1]).cos()"
    return rng.choice(
        [
            Block(f"{name} += 1", f"{name} = 0"),
            Block(f"{table}\nh = h + {name}[: h.shape[1], None]", f"{name} = torch.arange({far}).cos()", lengths),
            Block(f"{name} += 1\nif {name} > {late}:\n    h = h * 2.0", f"{name} = 0", is_state=True),
            Block(f"{name} = max({name}, x.shape[1])\nh = h * ({far} / {name})", f"{name} = {far}", is_state=True),
            Block(f"{name} |= bool(x.sum() > {limit})\nh = h + float({name})", f"{name} = False", is_state=True),
        ]
    )


KINDS = {layer: 4, size_decision: 5, value_decision: 3, loop: 2, write_in_place: 2, coupled_rows: 1.5, memory: 0.7}
_FILE = """\
import math

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)
{setup}

    def forward(self, x):
        h = x
{code}
        return {result}


def get_model():
    torch.manual_seed({seed})
    return Model().eval()


def get_dataloader():
    rng = torch.Generator().manual_seed({seed})
    return [torch.randn(rows, steps, 4, generator=rng) for rows, steps in {shapes}]
"""


def model(seed):
    """The model file's text, and its blocks."""
    rng = random.Random(seed)
    kinds = rng.choices(list(KINDS), list(KINDS.values()), k=rng.randint(2, 4))
    kinds.sort(key=lambda kind: kind not in (value_decision, coupled_rows))  # where special values are still whole
    blocks = [kind(rng, number) for number, kind in enumerate(kinds)]
    blocks.sort(key=lambda block: block.is_state)  # last, where no normalisation can undo it
    setup, code = (
        textwrap.indent("\n".join(filter(None, (getattr(block, part) for block in blocks))), " " * 8)
        for part in ("setup", "code")
    )
    result = rng.choice(["self.head(h)", "self.head(h).sum(1)", "self.head(h.mean(1))"])
    shapes = [(rng.randint(2, 4), rng.randint(9, 20)) for _ in range(4)]
    return _FILE.format(setup=setup, code=code, result=result, seed=seed, shapes=shapes), blocks


def holdout(seed, blocks):
    """Requests that the builder never saw, in groups that a batcher could merge."""
    rng, draws = random.Random(-seed), torch.Generator().manual_seed(seed + 10_000)
    values = [value for block in blocks for value in block.values]
    for steps in sorted({1, 13, rng.randint(41, 900), *(length for block in blocks for length in block.lengths)}):
        group = [torch.randn(rows, steps, 4, generator=draws) for rows in (1, 2, 5, 8, 45, *[2] * len(values))]
        for request, value in zip(group[5:], values if steps else (), strict=False):
            request[1, -1, 2] = value
        yield [request for request in group if len(request) < 45 or steps < 100]
