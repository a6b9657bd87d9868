"""Writes layers.safetensors: what PyTorch's recurrent layers, attention and Muon compute.

Each case has a twin of the same name in tests/tensor/nn/. It needs the packages torch and
safetensors. Layers compute in f64 from f32 inputs, and their results are rounded once.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from make_ops import Tensors, rounded, under
from safetensors.torch import save_file
from torch import Tensor, nn

HERE = Path(__file__).resolve().parent
MUON_STEPS = 3
MUONS: dict[str, dict[str, Any]] = {
    "default": {},
    "plain": {"lr": 0.1, "momentum": 0.5, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"},
    "tuned": {
        "lr": 0.05,
        "weight_decay": 0.5,
        "ns_coefficients": (2.0, -1.5, 0.5),
        "eps": 4.0,
        "ns_steps": 3,
        "adjust_lr_fn": "spectral_unclamped",
    },
}


def case(module: nn.Module, inputs: Tensors, call: Callable[..., Sequence[Tensor]]) -> Tensors:
    """The weights, the inputs, the outputs, and the gradients of the sum of their sines."""
    start = {name: t + 0.2 * torch.randn_like(t) for name, t in module.state_dict().items()}
    module.double().load_state_dict(start)
    leaves = {n: t.double().requires_grad_() for n, t in inputs.items() if t.is_floating_point()}
    outputs = call(module, **(inputs | leaves))
    torch.autograd.backward([y.sin().sum() for y in outputs])
    trained = dict(module.named_parameters()) | leaves
    return (
        under("weights", start)
        | under("input", inputs)
        | under("output", {str(i): y for i, y in enumerate(outputs)})
        | under("grad", {name: t.grad for name, t in trained.items() if t.grad is not None})
    )


def packed(module: nn.LSTM, x: Tensor, lengths: Tensor) -> Sequence[Tensor]:
    """An LSTM on sequences of unequal lengths."""
    rnn = nn.utils.rnn
    y, state = module(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return [rnn.pad_packed_sequence(y, batch_first=True)[0], *state]


def with_state(module: nn.LSTM, x: Tensor, h: Tensor, c: Tensor) -> Sequence[Tensor]:
    y, state = module(x, (h, c))
    return [y, *state]


def recurrent_cases() -> dict[str, Tensors]:
    x, h = torch.randn(5, 3, 4), torch.randn(4, 3, 2)
    return {
        "gru": case(nn.GRU(4, 3, bias=False), {"x": x}, lambda m, x: m(x)),
        "deep gru": case(
            nn.GRU(4, 2, 2, batch_first=True, bidirectional=True),
            {"x": torch.randn(3, 5, 4), "h": h},
            lambda m, x, h: m(x, h),
        ),
        "deep lstm": case(
            nn.LSTM(4, 3, 2, bidirectional=True, proj_size=2),
            {"x": x, "h": h, "c": torch.randn(4, 3, 3)},
            with_state,
        ),
        "packed lstm": case(
            nn.LSTM(4, 2, 2, batch_first=True, bidirectional=True),
            {"x": x, "lengths": torch.tensor([2, 3, 1, 3, 2])},
            packed,
        ),
    }


def attention_cases() -> dict[str, Tensors]:
    x = torch.randn(2, 4, 6)
    future = torch.ones(4, 4, dtype=torch.bool).triu(1)
    padding = torch.tensor([[False, False, False, True, True], [False] * 5])
    return {
        "causal": case(
            nn.MultiheadAttention(6, 2, batch_first=True),
            {"x": x},
            lambda m, x: m(x, x, x, attn_mask=future, need_weights=False)[:1],
        ),
        "cross": case(
            nn.MultiheadAttention(6, 3, kdim=4, vdim=5),
            {
                "q": torch.randn(3, 2, 6),
                "k": torch.randn(5, 2, 4),
                "v": torch.randn(5, 2, 5),
                "padding": padding,
                "mask": torch.rand(6, 3, 5) < torch.tensor([0, 0.4, 0.4, 0.4, 0.4]),
            },
            lambda m, q, k, v, padding, mask: m(q, k, v, padding, True, mask),
        ),
        "appended": case(
            nn.MultiheadAttention(6, 2, 0, False, True, True, batch_first=True),
            {"x": x, "y": torch.randn(2, 4, 6), "mask": torch.randn(4, 4)},
            lambda m, x, y, mask: m(
                x, y, y, None, True, mask.masked_fill(future, -torch.inf), False
            ),
        ),
    }


def image_case() -> Tensors:
    model = nn.Sequential(
        nn.GroupNorm(2, 4, eps=0.01),
        nn.AdaptiveMaxPool2d((4, 3)),
        nn.GroupNorm(1, 4, affine=False),
        nn.AdaptiveAvgPool2d((3, 2)),
        nn.Flatten(2),
        nn.AdaptiveMaxPool1d(4),
        nn.AdaptiveAvgPool1d(3),
    )
    return case(model, {"x": torch.randn(2, 4, 5, 7)}, lambda m, x: [m(x)])


def muon_steps() -> Tensors:
    """A wide and a tall matrix, their gradients in each step, and where each Muon takes them."""
    start = {"wide": torch.randn(5, 9), "tall": torch.randn(12, 4)}
    grads = {name: torch.randn(MUON_STEPS, *t.shape) for name, t in start.items()}
    results = under("start", start) | under("grads", grads)
    for rule, settings in MUONS.items():
        weights = {name: t.clone() for name, t in start.items()}
        optimizer = torch.optim.Muon(weights.values(), **settings)
        for step in range(MUON_STEPS):
            for name, weight in weights.items():
                weight.grad = grads[name][step]
            optimizer.step()
        results |= under(rule, weights)
    return results


def main() -> None:
    torch.manual_seed(0)
    cases = recurrent_cases() | attention_cases() | {"images": image_case(), "muon": muon_steps()}
    tensors: Tensors = {}
    for name, results in cases.items():
        tensors |= under(name, rounded(results))
    save_file(tensors, str(HERE / "layers.safetensors"), {"torch": str(torch.__version__)})


if __name__ == "__main__":
    main()
