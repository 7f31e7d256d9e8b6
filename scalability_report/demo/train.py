"""The demo's training: a small convolutional network on synthetic images. Plain PyTorch."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(on_gpu: bool) -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    samples, batch_size, width = (32768, 256, 256) if on_gpu else (3072, 32, 24)
    torch.manual_seed(0)
    images = torch.randn(samples, 3, 32, 32)
    dataset = TensorDataset(images, images.mean(dim=(2, 3)).argmax(dim=1))
    sampler: DistributedSampler[tuple[torch.Tensor, ...]] = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=batch_size, sampler=sampler)
    network = nn.Sequential(
        nn.Conv2d(3, width, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(8),
        nn.Flatten(),
        nn.Linear(128 * width, 128),
        nn.ReLU(),
        nn.Linear(128, 3),
    )
    model = DistributedDataParallel(network.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

    for epoch in range(3):
        sampler.set_epoch(epoch)
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
        print(f"rank {dist.get_rank()}, epoch {epoch}: loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    (kind,) = sys.argv[1:]
    dist.init_process_group("nccl" if kind == "cuda" else "gloo")
    train(on_gpu=kind == "cuda")
    dist.destroy_process_group()
