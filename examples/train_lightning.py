"""PyTorch Lightning with the callback. Under `scalability record` the callback can be left out.

torchrun --nproc-per-node=2 examples/train_lightning.py
"""

import os

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from scalability_profiling.integrations.lightning import ScalabilityCallback


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 4))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def loader(samples: int) -> DataLoader:
    features = torch.randn(samples, 64)
    return DataLoader(TensorDataset(features, features[:, :4].argmax(dim=1)), batch_size=32)


def main() -> None:
    torch.manual_seed(0)
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    trainer = lightning.Trainer(
        devices=devices,
        num_nodes=ranks // devices,
        max_epochs=3,
        accumulate_grad_batches=2,
        callbacks=[ScalabilityCallback()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(), loader(2048), loader(256))


if __name__ == "__main__":
    main()
