import gc
import weakref

import torch

from tests.support.recording import as_rank, only_summary


def test_looking_for_the_model_keeps_no_tensor_alive(clock):
    model, kept = torch.nn.Linear(3, 2), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    gc.disable()
    try:
        with as_rank() as recorder:
            for _ in recorder.steps(range(4)):
                output = model(torch.ones(3))
                output.sum().backward()
                optimizer.step()
                kept.append(weakref.ref(output))
                assert [one() is not None for one in kept[:-1]] == [False] * (len(kept) - 1)
                clock.sleep(1)
    finally:
        gc.enable()
    assert only_summary().training.parameters == 8
