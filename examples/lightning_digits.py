"""Learn an MLP's drop rates on DIGITS with Lightning. Needs lightning and scikit-learn.

python examples/lightning_digits.py
"""

import argparse
from typing import Any

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lbd
from lbd.integrations import LightningMixin, drop_rates


class Classifier(LightningMixin, lightning.LightningModule):  # The mixin logs and clips.
    def __init__(self, train_size: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.train_size = train_size
        self.net = nn.Sequential(
            nn.Dropout(0.1), nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, 10)
        )
        lbd.convert(self.net, "learnable")  # In here, so that load_from_checkpoint repeats it.

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        loss = lbd.arm_loss(self, lambda: F.cross_entropy(self.net(x), y, reduction="none"))
        self.log("loss", loss)  # Outside the closure, which runs twice.
        return loss + lbd.kl_divergence(self) / self.train_size

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(lbd.param_groups(self, rate_lr=0.01), lr=3e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--out", default="lightning-out", help="for logs and checkpoints")
    arguments = parser.parse_args()

    lightning.seed_everything(0)
    images, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits))
    x, y = torch.tensor(images / 16).float()[order], torch.tensor(digits)[order]
    model = Classifier(train_size=1400)
    trainer = lightning.Trainer(
        max_epochs=arguments.epochs,
        gradient_clip_val=1.0,
        logger=CSVLogger(arguments.out),
        log_every_n_steps=10,
        devices=1,
    )
    trainer.fit(model, DataLoader(TensorDataset(x[:1400], y[:1400]), batch_size=50, shuffle=True))

    result = lbd.mc_predict(model.net, x[1400:])
    right = result.probs.argmax(1) == y[1400:]
    print(f"Drop rates: {drop_rates(model)}")
    print(f"Test accuracy: {right.float().mean():.1%}")
    entropy = result.predictive_entropy
    print(f"Entropy: {entropy[right].mean():.2f} if right, {entropy[~right].mean():.2f} if not")


if __name__ == "__main__":
    main()
