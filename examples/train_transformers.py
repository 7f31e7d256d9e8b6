"""A tiny GPT-2 on random tokens. Under `scalability record` the callback can be left out.

torchrun --nproc-per-node=2 examples/train_transformers.py
"""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from scalability_profiling.integrations.transformers import ScalabilityCallback


def texts(count: int) -> list[dict[str, torch.Tensor]]:
    return [{"input_ids": row, "labels": row} for row in torch.randint(128, (count, 16))]


def main() -> None:
    torch.manual_seed(0)
    size = {"vocab_size": 128, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**size, bos_token_id=0, eos_token_id=0))
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=not torch.cuda.is_available(),
            num_train_epochs=3,
            per_device_train_batch_size=8,
            gradient_accumulation_steps=2,
            eval_strategy="epoch",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            ddp_find_unused_parameters=False,
        )
        Trainer(
            model,
            arguments,
            train_dataset=texts(512),
            eval_dataset=texts(64),
            callbacks=[ScalabilityCallback()],
        ).train()


if __name__ == "__main__":
    main()
