"""Synthetic output of training programs, spelt as their sources spell it."""


def megatron(size=8, step_ms=500.0, steps=range(10, 101, 10), batch=64, tp=2, hidden=1024):
    lines = [
        f"using world size: {size}, data-parallel size: {size // tp}, context-parallel size: 1, "
        "hierarchical context-parallel sizes: None, encoder-tensor-model-parallel size: 0, "
        f"tensor-model-parallel size: {tp}, pipeline-model-parallel size: 1",
        *(
            f"  {name} {'.' * 20} {value}"
            for name, value in {
                "bf16": True,
                "fp16": False,
                "fp8": None,
                "ffn_hidden_size": 4 * hidden,
                "hidden_size": hidden,
                "micro_batch_size": 2,
                "num_layers": 24,
                "seq_length": 2048,
                "train_iters": 100,
            }.items()
        ),
        "time to initialize megatron (seconds): 12.500",
        "[after megatron is initialized] datetime: 2025-03-01 10:00:00 ",
        "[before the start of training step] datetime: 2025-03-01 10:00:30 ",
    ]
    for index, step in enumerate(steps):
        lines.append(megatron_step(step, step_ms * (1 if index else 3), batch))
    return "\n".join(lines) + "\n"


def megatron_step(step, step_ms, batch=64):
    return (
        f" [2025-03-01 10:01:00] iteration {step:8d}/     100 | consumed samples: "
        f"{step * batch:12d} | elapsed time per iteration (ms): {step_ms:.1f} | throughput per GPU "
        "(TFLOP/s/GPU): 150.0 | energy per GPU (J/iter/GPU): 180.0 | learning rate: 1.000000E-04 | "
        f"global batch size: {batch:5d} | lm loss: {100 / step:.6E} | loss scale: 1.0 | grad "
        "norm: 1.426 | number of skipped iterations:   0 | number of nan iterations:   0 |"
    )


def torchtitan(shards=4, tp=2, tps=5000, gpu="NVIDIA H100 80GB HBM3", ranks=2):
    lines = [
        "Starting job: Llama 3 8B training",
        f"Building 2-D device mesh with ['dp_shard', 'tp'], [{shards}, {tp}]",
        f"CUDA capacity: {gpu} with 79.10GiB memory",
        *([] if "H100" in gpu else [f"Peak flops undefined for: {gpu}, fallback to A100"]),
        "\x1b[34mModel llama3 8B \x1b[31msize: 8,030,261,248 total parameters\x1b[39m",
        f"Trainer is initialized with local batch size 2, global batch size {2 * shards}, gradient "
        "accumulation steps 1, sequence length 8192, total steps 50 (warmup 2)",
    ]
    for step in (1, 10, 20, 30, 40, 50):
        lines.append(
            f"\x1b[31mstep: {step:2}  \x1b[32mloss: {9 - step / 10:7.4f}  grad_norm:  2.6422  "
            f"\x1b[33mmemory: 60.50GiB(76.49%)  \x1b[34mtps: {tps if step > 1 else 300:,}  "
            "\x1b[36mtflops: 296.82  \x1b[35mmfu: 30.00%\x1b[39m"
        )
        if step == 20:
            lines.append("validate step: 20  loss:  7.5000  memory: 70.00GiB(88.50%)  tps: 20,000")
    prefix = "[rank{}]:[titan] 2025-07-21 15:57:42,774 - root - INFO - "
    return "".join(f"{prefix.format(rank)}{line}\n" for line in lines for rank in range(ranks))


def nemo(size=16, step_s=1.25):
    lines = [
        "[NeMo I 2025-01-01 10:00:00 megatron_init:426] Rank 0 has context parallel group: [0]",
        "[NeMo I 2025-01-01 10:00:00 megatron_init:450] Rank 0 has tensor model parallel group: "
        "[0, 1, 2, 3]",
        f"All distributed processes registered. Starting with {size} processes",
        *(
            f"Training epoch 0, iteration {step}/9 | lr: 1.499e-07 | global_batch_size: 128 | "
            f"global_step: {step} | reduced_train_loss: {11 - step / 10} | train_step_timing in s: "
            f"{step_s if step else 40.1}" + (f" | consumed_samples: {128 * step}" if step else "")
            for step in range(10)
        ),
    ]
    return "".join(f" 0: {line}\n" for line in lines)
