"""Prints the bytes of shared memory and the PTX of a matrix product that Triton compiles for sm_80.

Its use of the tensor cores is known to be right on hardware, so it proves the simulator's.
Usage: triton_product.py fp16|bf16 TRANSPOSES_A TRANSPOSES_B, where those are 0 or 1.
"""

import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def product(a: tl.tensor, b: tl.tensor, c: tl.tensor, a_t: tl.constexpr, b_t: tl.constexpr) -> None:
    """[64, 160] times [160, 64]. The last step reaches past the depth, and fills up with zeros."""
    side, sums = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for start in range(0, 160, 64):
        depth = start + side
        in_a = side[:, None] + depth[None, :] * 64 if a_t else side[:, None] * 160 + depth[None, :]
        in_b = depth[:, None] + side[None, :] * 160 if b_t else depth[:, None] * 64 + side[None, :]
        left = tl.load(a + in_a, mask=depth[None, :] < 160, other=0.0)
        right = tl.load(b + in_b, mask=depth[:, None] < 160, other=0.0)
        sums = tl.dot(left, right, sums)
    tl.store(c + side[:, None] * 64 + side[None, :], sums)


if __name__ == "__main__":
    dtype, a_t, b_t = sys.argv[1:]
    source = ASTSource(
        product,
        signature={"a": f"*{dtype}", "b": f"*{dtype}", "c": "*fp32", "a_t": "constexpr", "b_t": "constexpr"},
        constexprs={"a_t": int(a_t), "b_t": int(b_t)},
        attrs={(at,): [["tt.divisibility", 16]] for at in range(3)},
    )
    compiled = triton.compile(source, GPUTarget("cuda", 80, 32), {"num_stages": 3})
    print(compiled.metadata.shared)
    print(compiled.asm["ptx"])
