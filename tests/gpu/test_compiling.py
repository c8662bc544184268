"""What is compiled for real cards, without one."""

import pytest
import torch
import transformers
import triton
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from syco.models.local import hooks, kernel
from tests.tiny import ARCHITECTURES

pytestmark = pytest.mark.pretend

SHARED_MEMORY = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
"""By compute capability: the most KiB for a thread block, from CUDA's programming guide."""

TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int32: "i32"}


class Card:
    """Compiles the kernel in place of launching it, and refuses what the card would."""

    def __init__(self, function, capability):
        self.function, self.capability, self.tried = function, capability, []

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, num_warps, num_stages, **constants):
        signature, aligned = {}, {}
        for number, value in enumerate(arguments):
            if isinstance(value, torch.Tensor):
                kind = "*" + TYPES[value.dtype]
            else:
                kind = "i32" if isinstance(value, int) else "fp32"
            signature[self.function.arg_names[number]] = kind
            if kind.startswith("*") or (kind == "i32" and value % 16 == 0):
                aligned[number,] = [["tt.divisibility", 16]]
        signature |= dict.fromkeys(constants, "constexpr")
        compiled = triton.compile(
            ASTSource(self.function, signature, constants, aligned),
            GPUTarget("cuda", self.capability, 32),
            {"num_warps": num_warps, "num_stages": num_stages},
        )
        self.tried.append(compiled)
        most = SHARED_MEMORY[self.capability] << 10
        if compiled.metadata.shared > most:
            raise triton.OutOfResources(compiled.metadata.shared, most, "shared memory")


@pytest.mark.parametrize(
    ("capability", "dtype", "width", "extras"),
    [
        (75, torch.float16, 128, False),
        (80, torch.bfloat16, 128, False),
        (86, torch.bfloat16, 512, False),
        (86, torch.float32, 256, False),
        (89, torch.bfloat16, 256, True),
        (90, torch.bfloat16, 128, False),
        (100, torch.bfloat16, 64, True),
        (120, torch.bfloat16, 512, False),
    ],
)
def test_the_kernel_fits_each_cards_shared_memory(capability, dtype, width, extras, monkeypatch):
    monkeypatch.setattr(kernel, "_attend", card := Card(kernel._attend.real, capability))
    monkeypatch.setattr(kernel, "_TOO_LARGE", set())
    q, pool = (torch.zeros(1, heads, width, dtype=dtype) for heads in (32, 8))
    slots, tiles = (torch.zeros(size, dtype=torch.int32) for size in ((1,), (1, 4)))
    cap, sinks = (50.0, torch.zeros(32, dtype=dtype)) if extras else (None, None)
    rows = kernel.tile_rows(q, share=4, prefill=True)
    kernel.attend(q, pool, pool, slots, tiles, rows, 0.1, 4096, cap, sinks)
    assert card.tried[-1].asm["cubin"]
    assert card.tried[-1].metadata.shared <= SHARED_MEMORY[capability] << 10


def test_a_kernel_that_is_too_large_is_tried_again_smaller(monkeypatch):
    monkeypatch.setitem(SHARED_MEMORY, 90, 32)
    test_the_kernel_fits_each_cards_shared_memory(90, torch.bfloat16, 128, False, monkeypatch)
    assert len(kernel._attend.tried) == 2


class Compiled:
    compiled = True


@torch.no_grad()
def test_two_kinds_of_layer_compile_on_each_of_three_gpus():
    """That is 12 graphs, where Dynamo's default limit is 8."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    settings = ARCHITECTURES["gemma2"] | {"num_hidden_layers": 6, "vocab_size": 8}
    config = transformers.AutoConfig.for_model("gemma2", **settings)
    with torch.device("meta"):
        layers = transformers.AutoModel.from_config(config).eval().layers
    config._attn_implementation_internal = hooks.ATTENTION
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fake(shape, layer):
        with mode:
            return torch.zeros(shape, device=f"cuda:{layer // 2}")

    for number, layer in enumerate(layers):
        for module in layer.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(fake(weight.shape, number), False))
        hooks.compile_layer(layer, {"backend": "eager"})
    with hooks.running(Compiled()):
        for rows in (171, 9, 500):
            for number, layer in enumerate(layers):
                x, cos, sin = (fake((1, rows, width), number) for width in (32, 16, 16))
                layer(x, position_embeddings=(cos, sin))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 12
