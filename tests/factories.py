"""Factories of small modules, in a file whose globals do not change while tests run."""

from torch import nn


class Extrapolator(nn.Module):
    def __init__(self, layout, width=8):
        super().__init__()
        self.hidden = nn.Linear(3 * len(layout.skeleton), width)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(width, layout.future * 3 * len(layout.skeleton))

    def forward(self, history):
        velocity = (history[:, -1] - history[:, -2]).flatten(1)
        displacements = self.head(self.dropout(self.hidden(velocity).tanh()))
        return history[:, -1:] + 0.1 * displacements.unflatten(1, (-1, *history.shape[2:]))


def build_lazy_module(layout):
    module = Extrapolator(layout)
    module.hidden = nn.LazyLinear(8)
    return module
