"""Writes ops.safetensors, the values and gradients that the tensor tests expect.

Run it after changing the table in tests/tensor/ops/ops_test.cpp, whose PyTorch expressions it
reads and evaluates. It needs the packages torch and safetensors. Inputs are f32; results are
computed in f64 and rounded once, so they carry no error of their own.
"""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

HERE = Path(__file__).resolve().parent
TABLE = HERE.parent / "tensor" / "ops" / "ops_test.cpp"
ROW = re.compile(r'\{"([^"]+)",\s*\[&\]')
STEPS = 5

Tensors = dict[str, Tensor]
MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]

# Each has a twin of the same name in tests/tensor/nn/nn_test.cpp.
OPTIMIZERS: dict[str, MakeOptimizer] = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.1),
    "momentum": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, weight_decay=0.05),
    "nesterov": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.8, nesterov=True),
    "adamw": torch.optim.AdamW,
    "tuned": lambda p: torch.optim.AdamW(p, lr=0.02, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.3),
    "clipped": lambda p: torch.optim.SGD(p, lr=0.5),
}


def make_inputs() -> Tensors:
    """The tensors that the table's expressions name."""
    mask = torch.rand(5, 7) < 0.6
    mask[3] = False  # A query that may look nowhere.
    targets = torch.randint(7, (3, 5))
    targets[::2, 1::2] = -100
    return {
        "x": 1.5 * torch.randn(3, 5, 7),
        "y": torch.randn(3, 5, 7),
        "positive": 0.25 + 2 * torch.rand(3, 5, 7),
        "row": torch.randn(7),
        "shift": torch.randn(7),
        "column": torch.randn(5, 1),
        "scalar": torch.tensor(0.7),
        "kinks": torch.tensor([[-1.0, 0, 1, 1, 0], [0, 0, 0, 0, 0], [2, -1, 2, -1, 2]]),
        "weight": torch.randn(9, 7),
        "bias": torch.randn(9),
        "matrices": torch.randn(2, 1, 7, 3),
        "q": torch.randn(2, 3, 5, 3),
        "k": torch.randn(2, 3, 7, 3),
        "v": torch.randn(2, 3, 7, 5),
        "mask": mask,
        "counts": torch.randint(-4, 5, (5, 7)),
        "ids": torch.randint(7, (3, 5)),
        "picks": torch.randint(3, (3, 4, 5)),
        "targets": targets,
    }


def evaluate_table(inputs: Tensors, mixture: Tensor) -> Tensors:
    """Each row's value, and the gradients of the sum of its elements weighted by `mixture`."""
    leaves = {n: t.double().requires_grad_() for n, t in inputs.items() if t.is_floating_point()}
    names = {"torch": torch, "F": functional, "sdpa": functional.scaled_dot_product_attention}
    results: Tensors = {}
    for expression in ROW.findall(TABLE.read_text()):
        value = eval(expression, {**names, **inputs, **leaves})
        results[f"value/{expression}"] = value
        if value.requires_grad:
            total = value.flatten() @ mixture[: value.numel()].to(value.dtype)
            grads = torch.autograd.grad(total, list(leaves.values()), allow_unused=True)
            for name, grad in zip(leaves, grads, strict=True):
                if grad is not None:
                    results[f"grad/{name}/{expression}"] = grad
    return results


def make_model() -> nn.Sequential:
    """One of each layer, with dropout turned off."""
    return nn.Sequential(
        nn.Embedding(7, 5),
        nn.LayerNorm(5),
        nn.Linear(5, 19),
        nn.Tanh(),
        nn.Dropout(0.5),
        nn.RMSNorm(19, eps=1e-6),
        nn.Linear(19, 7, bias=False),
    ).eval()


def train_model(ids: Tensor, targets: Tensor) -> Tensors:
    """The model's first weights, output and gradients, and where each optimizer takes it."""
    model = make_model()
    start = {name: t + 0.1 * torch.randn_like(t) for name, t in model.state_dict().items()}
    model.double().load_state_dict(start)

    def set_gradients() -> None:
        model.zero_grad()
        loss = functional.cross_entropy(model(ids).flatten(0, 1), targets.flatten())
        torch.autograd.backward(loss)

    set_gradients()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    results = {"logits": model(ids)} | under("start", start) | under("grad", grads)

    for name, make_optimizer in OPTIMIZERS.items():
        model.load_state_dict(start)
        optimizer = make_optimizer(model.parameters())
        norms = []
        for _ in range(STEPS):
            set_gradients()
            if name == "clipped":
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.25))
            optimizer.step()
        results |= under(name, model.state_dict())
        if norms:
            results["norms"] = torch.stack(norms)
    return results


def train_image_model() -> Tensors:
    """One of each spatial layer: a pass in training mode, and then one in evaluation mode."""
    model = nn.Sequential(
        nn.BatchNorm2d(4, eps=0.01, momentum=0.3),
        nn.Conv2d(4, 6, (3, 2), padding=1, groups=2),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(6, 3, 3, stride=2, groups=3, bias=False),
        nn.Upsample(scale_factor=(2, 1), mode="bilinear"),
        nn.AvgPool2d(3, stride=2),
        nn.Flatten(2),
        nn.Conv1d(3, 5, 3, stride=2),
        nn.MaxPool1d(2),
        nn.ConvTranspose1d(5, 2, 2),
        nn.AvgPool1d(2),
    )
    x = 3 + torch.randn(7, 4, 5, 7) * torch.arange(1, 8).view(7, 1, 1, 1)
    results = {"x": x} | under("start", model.double().state_dict())
    results["training"] = model(x.double())
    torch.autograd.backward(results["training"].square().sum())
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    results |= under("grad", grads) | under("after", model.state_dict())
    return results | {"evaluation": model.eval()(x.double())}


def every_type() -> Tensors:
    """Small integers in each type that Troupe has, under its name for the type."""
    types = {
        "bool": torch.bool,
        "u8": torch.uint8,
        "i32": torch.int32,
        "i64": torch.int64,
        "f16": torch.float16,
        "bf16": torch.bfloat16,
        "f32": torch.float32,
        "f64": torch.float64,
    }
    return {name: torch.arange(15).view(3, 5).to(dtype) for name, dtype in types.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    """Contiguous copies, with `prefix` and a slash before their names."""
    return {f"{prefix}/{name}": t.detach().contiguous().clone() for name, t in tensors.items()}


def rounded(tensors: Tensors) -> Tensors:
    return {name: t.float() if t.is_floating_point() else t for name, t in tensors.items()}


def main() -> None:
    torch.manual_seed(0)
    inputs = make_inputs()
    mixture = torch.randn(512)
    tensors = (
        under("input", inputs | {"mixture": mixture})
        | under("table", rounded(evaluate_table(inputs, mixture)))
        | under("model", rounded(train_model(inputs["ids"], inputs["targets"])))
        | under("image_model", rounded(train_image_model()))
        | under("type", every_type())
    )
    save_file(tensors, str(HERE / "ops.safetensors"), {"torch": str(torch.__version__)})


if __name__ == "__main__":
    main()
