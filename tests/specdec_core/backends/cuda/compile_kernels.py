"""Compile the kernels for a GPU that is not here, from launches at real models' shapes. Prints JSON for each.

It needs a process of its own, since Triton decides at import whether it interprets.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from specdec_core.backends.cuda import attention, dequantise, matmul, ops, routing, sampling, wide_attention
from specdec_core.backends.cuda.padding import StaticBatch
from specdec_core.backends.cuda.recurrent import FusedRecurrence
from specdec_core.backends.eager.matrices import WeightFormat
from specdec_core.backends.eager.ops import Norm
from specdec_core.backends.kv_cache import KvLayer, KvShape
from specdec_core.models.families import spec_of
from specdec_core.models.layers import Mlp, ShortConv

CPU, DTYPE, OPS = torch.device("cpu"), torch.bfloat16, ops.FusedOps()
PLAIN, FP8 = WeightFormat(0), WeightFormat(8, is_fp8=True, group_size=128, scale_dtype=torch.float32)
Q4_K, Q6_K = WeightFormat(4, group_size=32, has_offsets=True), WeightFormat(8, group_size=16, zero=32)
IQ4 = WeightFormat(4, group_size=32, zero=128, levels=tuple(range(16)))


def spills_in_loops(sass):
    """The loads and stores of local memory in inner loops: those with no loop inside, or with tensor-core work."""
    lines = [(int(address, 16), text) for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)]
    branches = [(re.search(r"\bBRA\b.*0x([0-9a-f]+)", text), address) for address, text in lines]
    loops = [range(int(branch[1], 16), address) for branch, address in branches if branch]

    def loops_around(pattern):
        found = [address for address, text in lines if re.search(pattern, text)]
        return [min((loop for loop in loops if address in loop), key=len, default=None) for address in found]

    inner = [loop for loop in loops if not any(other and loop.start < other.stop < loop.stop for other in loops)]
    inner += filter(None, loops_around(r"MMA\b"))
    return sum(loop in inner for loop in loops_around(r"\b(LDL|STL)\b"))


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()

        def dump(what):
            return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, what, cubin.name], text=True)

        registers, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", dump("-res-usage")).groups())
        return {
            "name": compiled.name,
            "registers": registers,
            "shared_bytes": compiled.metadata.shared,
            "spills_in_loops": spills_in_loops(dump("-sass")) if stack_bytes else 0,
            "integer_conversions": len(re.findall(r"cvt\.rn\.b?f\d+\.[us]\d+", compiled.asm["ptx"])),
        }


def compile_in_place_of_launching(capability):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    seen = set()

    def launch(kernel, grid):
        def compile_only(*arguments, **options):
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                constants = [each for each in arguments if isinstance(each, int | dequantise.Layout)], options
                print(json.dumps(describe(compiled) | {"arguments": str(constants)}), flush=True)

        return compile_only

    triton.JITFunction.__getitem__ = launch


def empty(*shape, dtype=DTYPE):
    """Its pages are never touched, so it takes no memory."""
    return torch.empty(shape, dtype=dtype)


def launch_attention(widths, num_heads, num_kv_heads, head_dim=128, kv_dtype="bfloat16", window=0):
    layer = KvLayer(KvShape((0,), num_kv_heads, head_dim), kv_dtype, 2, CPU)
    for width in widths:
        queries, keys = empty(width, num_heads, head_dim), torch.zeros(width, num_kv_heads, head_dim, dtype=DTYPE)
        attention.attend(StaticBatch(64, 1, CPU).view(width), layer, queries, keys, keys, 0.1, window)
    return layer


def matrix_of(fmt, num_rows, num_inputs):
    numbers = empty(16, dtype=fmt.scale_dtype)
    return SimpleNamespace(
        **{"format": fmt, "num_rows": num_rows, "num_inputs": num_inputs, "dtype": DTYPE, "column_order": None},
        codes=empty(16, dtype=torch.uint8 if fmt.bits else DTYPE),
        scales=numbers if fmt.bits else None,
        offsets=numbers if fmt.has_offsets else None,
        levels=empty(16, dtype=torch.uint8) if fmt.levels else None,
    )


def launch_products(fmt, widths, height, num_inputs, num_experts=None):
    matrix = matrix_of(fmt, height * (num_experts or 1), num_inputs)
    for width in widths:
        matmul.multiply(matrix, empty(width, num_inputs), num_experts and torch.arange(num_experts + 1))
    return matrix


def norm_of(*shape):
    return Norm(empty(*shape, dtype=torch.float32), None, 1e-5, False)


def launch_layer_kernels(hidden_size, mlp_size, num_heads, *, has_head_norms):
    x, angles = empty(8, hidden_size), empty(8, 64, dtype=torch.float32)
    OPS.add_and_norm(x, x, 1.0, norm_of(hidden_size))
    OPS.activate(empty(8, 2 * mlp_size), Mlp(size=mlp_size))
    OPS.apply_rope(empty(8, num_heads, 128), (angles, angles), norm_of(num_heads, 128) if has_head_norms else None)


def launch_sampling(vocab_size):
    scores, slots = empty(2, vocab_size, dtype=torch.float32), torch.arange(2)
    sampling.penalise(scores, empty(2, vocab_size, dtype=torch.int32), slots, slots[:, None], scores[:, :3])
    sampling.choose(scores, empty(2, 6, dtype=torch.float64), 5)


def launch_dense_8b():
    """Llama 3.1 8B in Q4_K_M."""
    layer = launch_attention((1, 512), 32, 8)
    wide_attention._gather(layer, torch.arange(2), range(32), range(8), DTYPE)
    launch_layer_kernels(4096, 14336, 40, has_head_norms=False)
    dequantise.dequantise(launch_products(Q4_K, (1, 32, 128), 6144, 4096), 1, range(64))
    launch_products(Q6_K, (1, 128), 4096, 14336)
    launch_sampling(128256)


def launch_routed_30b():
    """Qwen3-30B-A3B, in 16 bits and in Q4_K."""
    launch_attention((1, 512), 32, 4)
    launch_layer_kernels(2048, 768, 36, has_head_norms=True)
    shares, chosen = OPS.route(empty(8, 128), SimpleNamespace(num_routed=8, renormalises=True))
    OPS.combine(empty(64, 2048), chosen, shares)
    routing.sort_by_expert[(129,)](chosen, torch.arange(128), chosen, chosen, chosen, 64, 8, ops.BLOCK)
    launch_products(PLAIN, (8, 16384), 1536, 2048, 128)
    dequantise.dequantise(launch_products(Q4_K, (8, 16384), 2048, 768, 128), 128, range(64))
    launch_sampling(151936)


def launch_recurrent_layers():
    """Qwen3.5's delta net and LFM2's short convolution."""
    batch = StaticBatch(64, 1, CPU, has_states=True).view(128)
    delta_net = spec_of({"model_type": "qwen3_5_text"}).layers[0].mixer
    for mixer, num_constants in ((delta_net, 3), (ShortConv(size=2048, conv_size=3), 1)):
        layer = SimpleNamespace(index=0, constants=(torch.zeros(1),) * num_constants)
        FusedRecurrence(SimpleNamespace(recurrent_mixers={0: mixer}), CPU)(layer, empty(128, mixer.input_size), batch)


def launch_other_formats():
    """Gemma's large heads, windows and GELU, a quantised cache, greedy sampling, and the other kinds of weights."""
    launch_attention((1,), 8, 4, 256, "int4", 1024)
    launch_attention((16,), 8, 1, 512)
    OPS.activate(empty(8, 4096), Mlp(size=2048, activation="gelu_tanh"))
    OPS.activate(empty(8, 5760), Mlp(size=2880, clamp=7.0, alpha=1.702))
    OPS.norm(empty(8, 256), norm_of(256))
    sampling.choose(empty(2, 262144, dtype=torch.float32), None, 0)
    for fmt in (FP8, IQ4):
        launch_products(fmt, (1,), 4096, 4096)


if __name__ == "__main__":
    compile_in_place_of_launching(int(sys.argv[1]))
    for name in sys.argv[2:]:
        globals()[f"launch_{name}"]()
