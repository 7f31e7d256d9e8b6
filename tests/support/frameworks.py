"""One training, written for each framework, on a clock that it moves itself.

Each rank has 12 batches of 4 samples in an epoch, and updates after every second one. A fetch
takes 0.25 s and a batch's work 1 s, so an epoch takes 15 s. A validation takes 30 s.
"""

import os

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

EPOCHS = 3


def ranks():
    return int(os.environ.get("WORLD_SIZE", 1))


class Samples(torch.utils.data.Dataset):
    def __init__(self, clock, batches):
        self.clock, self.length = clock, 4 * batches * ranks()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.clock.sleep(0.25 / 4)
        return {"x": torch.ones(1), "labels": torch.ones(1)}


class Model(torch.nn.Module):
    def __init__(self, clock):
        super().__init__()
        self.clock, self.layer = clock, torch.nn.Linear(1, 1)

    def forward(self, x, labels):
        self.clock.sleep(1 if self.training else 9.75)
        return {"loss": self.layer(x).mean()}


def plain(clock, within=False):
    model = Model(clock)
    if ranks() > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    training, validation = (
        DataLoader(data, 4, sampler=DistributedSampler(data) if dist.is_initialized() else None)
        for data in (Samples(clock, 12), Samples(clock, 3))
    )
    for _ in range(EPOCHS):
        for step, batch in enumerate(training, 1):
            model.train()
            model(**batch)["loss"].backward()
            if step % 2 == 0:
                optimizer.step()
            if step % (6 if within else 12) == 0:
                model.eval()
                with torch.no_grad():
                    for batch in validation:
                        model(**batch)


def accelerate(clock, within=False):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), Model(clock)
    model, optimizer, training, validation = accelerator.prepare(
        model,
        torch.optim.SGD(model.parameters(), lr=0.1),
        DataLoader(Samples(clock, 12), 4),
        DataLoader(Samples(clock, 3), 4),
    )
    for _ in range(EPOCHS):
        for step, batch in enumerate(training, 1):
            model.train()
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
            if step % (6 if within else 12) == 0:
                model.eval()
                with torch.no_grad():
                    for batch in validation:
                        model(**batch)


def lightning(clock, within=False, package="lightning.pytorch", resume=None, **options):
    library = __import__(package, fromlist=["Trainer"])

    class Module(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(clock)

        def training_step(self, batch):
            loss = self.model(**batch)["loss"]
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", self.model(**batch)["loss"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    library.Trainer(
        accelerator="cpu",
        devices=ranks(),
        max_epochs=EPOCHS,
        accumulate_grad_batches=2,
        val_check_interval=6 if within else None,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    ).fit(
        Module(),
        DataLoader(Samples(clock, 12), 4),
        DataLoader(Samples(clock, 3), 4),
        ckpt_path=resume,
    )


def pytorch_lightning(clock, within=False, **options):
    lightning(clock, within, "pytorch_lightning", **options)


def transformers(clock, within=False, callbacks=None, resume=None, **options):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "output",
        use_cpu=True,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        eval_strategy="steps" if within else "epoch",
        eval_steps=3,
        save_steps=8,
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    Trainer(
        Model(clock),
        arguments,
        train_dataset=Samples(clock, 12),
        eval_dataset=Samples(clock, 3),
        callbacks=callbacks,
    ).train(resume)
