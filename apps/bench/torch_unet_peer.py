"""Trains the U-Net of apps/examples/unet in eager PyTorch on two threads, and prints its speed."""

from __future__ import annotations

import argparse
import json
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_peer import keep_heap

WARMUP, STEPS = 20, 100


def block(inputs: int, outputs: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


class UNet(nn.Module):
    def __init__(self, channels: int = 16, levels: int = 2) -> None:
        super().__init__()
        widths = [channels << level for level in range(levels + 1)]
        self.encoders = nn.ModuleList(
            nn.Sequential(*block(before, width), *block(width, width))
            for before, width in zip([1, *widths], widths, strict=False)
        )
        self.ups = nn.ModuleList(nn.ConvTranspose2d(w, w // 2, 2, 2) for w in widths[:0:-1])
        self.decoders = nn.ModuleList(nn.Sequential(*block(w, w // 2)) for w in widths[:0:-1])
        self.head = nn.Conv2d(channels, 1, 1)

    def forward(self, image: Tensor) -> Tensor:
        x, details = self.encoders[0](image), []
        for encoder in self.encoders[1:]:
            details.append(x)
            x = encoder(F.max_pool2d(x, 2))
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            x = decoder(torch.cat([up(x), details.pop()], 1))
        return image - self.head(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--channels-last", action="store_true")
    args = parser.parse_args()
    keep_heap()
    torch.set_num_threads(2)
    layout = torch.channels_last if args.channels_last else torch.contiguous_format
    model = UNet().to(memory_format=layout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    images = torch.randint(256, (4096, 1, 28, 28), dtype=torch.uint8)

    ends = []
    for _ in range(WARMUP + STEPS):
        clean = images[torch.randint(len(images), (args.batch,))] / 255
        noisy = (clean + 0.25 * torch.randn_like(clean)).clamp(0, 1)
        F.mse_loss(model(noisy.contiguous(memory_format=layout)), clean).backward()
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.monotonic())
    print(json.dumps({"images_per_s": STEPS * args.batch / (ends[-1] - ends[WARMUP - 1])}))


if __name__ == "__main__":
    main()
