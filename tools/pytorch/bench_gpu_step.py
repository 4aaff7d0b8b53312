"""Times a bf16 step of a model in SmolLM2's shape on a GPU, with the crate and in PyTorch.

It needs only PyTorch, and the weights are random. The crate keeps f32 moments and 16 more bits of each
weight, so PyTorch gets f32 weights under autocast.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable

import torch
from cargo import build_bench
from torch import Tensor, nn
from torch.nn import functional as F

VOCABULARY, HIDDEN, WIDE, LAYERS, HEADS, KV_HEADS, DIM = 49152, 576, 1536, 30, 9, 3, 64
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sizes = [HEADS * DIM, KV_HEADS * DIM, KV_HEADS * DIM, HIDDEN, WIDE, WIDE]
        self.q, self.k, self.v, self.out, self.gate, self.up = (nn.Linear(HIDDEN, n, False) for n in sizes)
        self.down = nn.Linear(WIDE, HIDDEN, False)
        self.attention_norm, self.mlp_norm = nn.RMSNorm(HIDDEN, 1e-5), nn.RMSNorm(HIDDEN, 1e-5)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (f(normed).unflatten(2, (-1, DIM)).transpose(1, 2) for f in (self.q, self.k, self.v))
        q, k = (t * cos + torch.cat([-t[..., DIM // 2 :], t[..., : DIM // 2]], -1) * sin for t in (q, k))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def median(work: Callable[[], object]) -> float:
    """The same rule as `median` in benches/gpu_step.rs."""
    times = []
    for _ in range(14):
        started = time.perf_counter()
        work()
        getattr(torch, DEVICE).synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[3:])


def in_pytorch(batch: int, length: int) -> dict[str, float]:
    with torch.device(DEVICE):
        table, norm = nn.Embedding(VOCABULARY, HIDDEN), nn.RMSNorm(HIDDEN, 1e-5)
        blocks = [Block() for _ in range(LAYERS)]
        tokens = torch.randint(VOCABULARY, (batch, length + 1))
        angles = (torch.arange(length)[:, None] * 1e5 ** -(torch.arange(0, DIM, 2) / DIM)).repeat(1, 2)
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()
    weights = list(nn.ModuleList([table, norm, *blocks]).parameters())
    optimizer = torch.optim.AdamW(weights, lr=1e-5, fused=True)

    def update() -> None:
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            x = table(tokens[:, :-1])
            for block in blocks:
                x = block(x, cos, sin)
            loss = F.cross_entropy(F.linear(norm(x), table.weight).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        update()

    seconds = median(step)
    return {"step": seconds, "step with clip_grad_norm": seconds, "clipping and AdamW": median(update)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worker", help="a built benches/gpu_step.rs, so that cargo is not needed")
    parser.add_argument("--sizes", nargs="+", default=["8x2048", "2x128"], help="batch x length")
    options = parser.parse_args()
    worker = options.worker or build_bench("gpu_step", cuda=DEVICE == "cuda")
    for size in options.sizes:
        batch, length = size.split("x")
        ours = json.loads(subprocess.run([worker, batch, length], stdout=subprocess.PIPE, check=True).stdout)
        for part, theirs in in_pytorch(int(batch), int(length)).items():
            times = f"{ours[part] * 1e3:.1f} ms, PyTorch {theirs * 1e3:.1f} ms"
            print(f"{size}, {part}: {times}, {theirs / ours[part]:.2f}x", flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
