"""A training on a fake clock. A fetch takes 0.25 s, and a batch's work 1 s."""

import torch
from pytest import approx
from torch.utils.data import DataLoader

from scalability_profiling.integrations.script import supervised
from scalability_profiling.recording.supervision import RecordOptions
from tests.support.recording import only_summary


class Training:
    def __init__(self, clock):
        self.clock = clock
        self.model = torch.nn.Linear(1, 1)
        self.optimizer = self.new_optimizer()
        self.loader, self.validation = self.new_loader(12), self.new_loader(3)
        self.batches = 0

    def new_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0)

    def new_loader(self, batches):
        return DataLoader(range(4 * batches), 4, collate_fn=self.collate)

    def collate(self, samples):
        self.clock.sleep(0.25)
        return torch.ones(len(samples), 1)

    def learn(self, update=True):
        self.model(torch.ones(1)).backward()
        self.clock.sleep(1)
        self.batches += 1
        if update:
            self.optimizer.step()

    def epoch(self, batches=None):
        for _ in self.loader if batches is None else batches:
            self.learn()

    def validate(self, batches=None):
        for _ in self.validation if batches is None else batches:
            self.clock.sleep(9.75)


def record_script(clock, script, **options):
    with supervised(RecordOptions(**{"experiment": "plain", "profile": False, **options})):
        training = Training(clock)
        script(training)
    return training


def epochs():
    return [(approx(p.full_time_s), p.full_steps) for p in only_summary().periods]


def sections():
    return {section.name: approx(section.total_s) for section in only_summary().sections}
