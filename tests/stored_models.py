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


class Sequences(nn.Module):
    """It has sites that only later releases convert."""

    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
        self.rnn, self.rates = nn.GRU(4, 2, 2, batch_first=True, dropout=0.2), [0.3]

    def forward(self, x):
        x = F.dropout(self.rnn(self.block(x))[0], self.rates[0], self.training)
        return F.dropout(x, 0.25, self.training)


class Mixed(nn.Module):
    """It has a site of each kind that format 2 knows. ``path`` is timm's ``DropPath``."""

    def __init__(self, path):
        super().__init__()
        self.rates, self.rate, self.path = [0.2, 0.0, 0.4], 0.3, path
        self.attention = nn.MultiheadAttention(4, 2, 0.1, batch_first=True)
        self.rnn, self.head = nn.LSTM(4, 4, 2, batch_first=True, dropout=0.2), nn.Linear(4, 2)

    def forward(self, x):
        for i in range(3):
            x = F.dropout(x.sin(), self.rates[i], self.training)
        x = F.scaled_dot_product_attention(x, x, x, dropout_p=self.rate if self.training else 0)
        x = x + self.path(self.attention(x, x, x)[0])
        return self.head(F.dropout1d(self.rnn(x)[0], self.rate, self.training))
