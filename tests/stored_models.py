"""The classes that the files in tests/data name. Moving or changing one breaks those files."""

import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.drop, self.linear = nn.Conv1d(3, 4, 1), nn.Dropout1d(0.2), nn.Linear(2, 2)
        self.rate, self.fixed = 0.3, nn.Dropout(0.4)

    def forward(self, x):
        return self.linear(self.fixed(F.dropout(self.drop(self.conv(x)), self.rate, self.training)))
