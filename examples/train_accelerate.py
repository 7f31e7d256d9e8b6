"""An Accelerate loop, which needs no change.

torchrun --nproc-per-node=2 -m scalability_profiling.record -- examples/train_accelerate.py
"""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def loader(samples: int) -> DataLoader:
    features = torch.randn(samples, 64)
    return DataLoader(TensorDataset(features, features[:, :4].argmax(dim=1)), batch_size=32)


def main() -> None:
    torch.manual_seed(0)
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 4))
    model, optimizer, training, validation = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), lr=0.1), loader(2048), loader(256)
    )
    for epoch in range(3):
        model.train()
        for features, labels in training:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.cross_entropy(model(features), labels))
                optimizer.step()
                optimizer.zero_grad()

        model.eval()
        with torch.no_grad():
            hits = torch.cat([model(x).argmax(dim=1) == y for x, y in validation])
        accuracy = accelerator.gather(hits.float()).mean()
        accelerator.print(f"epoch {epoch}: accuracy {accuracy:.2f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
