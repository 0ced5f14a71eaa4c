"""Compile the kernels for GPUs that are not here, from real launches. Prints a line of JSON for each.

It needs a process of its own, since Triton decides at import whether it interprets.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from specdec_core.backends.cuda import attention, layer_kernels, matmul, recurrent, sampling
from specdec_core.backends.cuda.padding import StaticBatch
from specdec_core.backends.kv_cache import KvLayer, KvShape
from specdec_core.models.families import spec_of
from tests.specdec_core.backends.cuda.test_matmul import FORMS, on_device

CPU = torch.device("cpu")


def compile_in_place_of_launching(capability):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)

    def launch(kernel, grid):
        def compile_only(*arguments, **options):
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            facts = {"cubin_bytes": len(compiled.asm["cubin"]), "shared_bytes": compiled.metadata.shared}
            print(json.dumps({"name": compiled.name, "capability": capability} | facts))

        return compile_only

    triton.JITFunction.__getitem__ = launch


def launch_attention(width, heads, head_dim, dtype, kv_dtype, window):
    layer = KvLayer(KvShape((0,), heads[1], head_dim), kv_dtype, 2, CPU)
    queries, keys = (torch.zeros(width, count, head_dim, dtype=dtype) for count in heads)
    attention.attend(StaticBatch(64, 1, CPU).view(width), layer, queries, keys, keys, 0.1, window)


def launch_layer_kernels():
    x, angles = torch.zeros(8, 4096, dtype=torch.bfloat16), torch.zeros(8, 64)
    weight = x[0].float()
    for update in (None, x):
        layer_kernels.add_and_norm(x, update, 1.0, weight, 1e-5)
    for is_gelu in (False, True):
        layer_kernels.gate(x, is_gelu=is_gelu)
    for norms in (None, weight.view(32, 128)):
        layer_kernels.rotate_heads(x.view(8, 32, 128), angles, angles, norms, 1e-5)


def launch_products():
    for index, build in enumerate(FORMS.values()):
        matrix = on_device(build(), torch.bfloat16, CPU)
        x = torch.zeros(64 if index % 2 else 1, matrix.num_inputs, dtype=torch.bfloat16)
        matmul.multiply(matrix, x, torch.arange(3) if index < 2 else None)


def launch_delta_net():
    spec = spec_of({"model_type": "qwen3_5_text"})
    net, batch = spec.layers[0].mixer, StaticBatch(64, 1, CPU, has_states=True).view(8)
    inputs = torch.zeros(8, net.conv_dim + 2 * net.num_value_heads, dtype=torch.bfloat16)
    recurrent.FusedRecurrence(spec, CPU)(SimpleNamespace(index=0, constants=(torch.zeros(1),) * 3), inputs, batch)


def launch_sampling():
    column = torch.zeros(2, 1)
    sampling.draw(torch.zeros(2, 128256), column, column, column, torch.zeros(2, 2, dtype=torch.int32))


if __name__ == "__main__":
    compile_in_place_of_launching(int(sys.argv[1]))
    launch_attention(64, (32, 8), 128, torch.bfloat16, "bfloat16", 0)
    launch_attention(1, (8, 4), 256, torch.bfloat16, "int4", 1024)
    launch_attention(16, (8, 1), 512, torch.bfloat16, "bfloat16", 0)
    launch_layer_kernels()
    launch_products()
    launch_delta_net()
    launch_sampling()
