"""Plain distributed PyTorch, which knows nothing of being measured.

scalability study --experiment example --workers 1,2 -- examples/train.py --strategy fsdp2
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def synthetic(samples: int) -> TensorDataset:
    features = torch.randn(samples, 64)
    return TensorDataset(features, features[:, :4].argmax(dim=1))


def distribute(network: nn.Module, strategy: str, device: torch.device) -> nn.Module:
    if strategy == "ddp":
        return DistributedDataParallel(network.to(device))
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for layer in network:
        if isinstance(layer, nn.Linear):
            fully_shard(layer, mesh=mesh)
    return fully_shard(network, mesh=mesh)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--strategy", choices=["ddp", "fsdp2"], default="ddp")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--samples", type=int, default=2048)
    parser.add_argument("--batch-size", type=int, default=64, help="for each rank")
    parser.add_argument("--lr", type=float, default=0.05)
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    torch.manual_seed(0)
    training, validation = synthetic(arguments.samples), synthetic(256)
    sampler = DistributedSampler(training)
    loader = DataLoader(training, arguments.batch_size, sampler=sampler)
    network = nn.Sequential(
        nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 4)
    )
    model = distribute(network, arguments.strategy, device)
    optimizer = torch.optim.SGD(model.parameters(), lr=arguments.lr, momentum=0.9)

    for epoch in range(arguments.epochs):
        sampler.set_epoch(epoch)
        model.train()
        for features, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(features.to(device)), labels.to(device)).backward()
            optimizer.step()

        model.eval()
        correct = 0
        with torch.no_grad():
            for features, labels in DataLoader(validation, arguments.batch_size):
                correct += (model(features.to(device)).argmax(dim=1).cpu() == labels).sum().item()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: accuracy {correct / len(validation):.2f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
