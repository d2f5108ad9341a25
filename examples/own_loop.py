"""afinar's training loop on a network of one's own: telling three spirals apart.

    python examples/own_loop.py [FOLDER]

With a FOLDER the run keeps checkpoints there: stop it with Ctrl-C, run it again, and it ends with
the same weights. Under `torchrun --nproc-per-node 2` each process draws batches of its own.
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from afinar import optim, training

STEPS = 600


def spirals(count):
    arm, radius = torch.randint(3, (count,)), 0.2 + torch.rand(count)
    angle = 2 * torch.pi * arm / 3 + 5 * radius + 0.25 * torch.randn(count)
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), arm


def loss(network, batch):
    points, arms = batch
    return nn.functional.cross_entropy(network(points), arms)


def show(history):
    if validation := history.validation_losses.get(history.steps):
        print(f"step {history.steps}: loss {history.losses[-1]:.3f}, validation {validation:.3f}")


torch.manual_seed(0)
known, held_out, unseen = spirals(2000), spirals(500), spirals(500)
network = nn.Sequential(
    *(nn.Linear(2, 64), nn.GELU(), nn.Dropout(0.05)),
    *(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3)),
)

history = training.fit(
    network,
    DataLoader(TensorDataset(*known), batch_size=64, shuffle=True),
    loss,
    optimizer=optim.optimizer("adamw", network, lr=0.02, weight_decay=0.01),
    schedule=optim.warmup_cosine(0.02, 0.0, warmup_steps=30, total_steps=STEPS),
    steps=STEPS,
    max_grad_norm=1.0,
    validation=training.Validation(
        lambda network: loss(network, held_out), every=100, patience=3, keep_best=True
    ),
    checkpoints=training.Checkpoints(sys.argv[1], every=100, resume=True) if sys.argv[1:] else None,
    callbacks=[show],
)

accuracy = (network.eval()(unseen[0]).argmax(1) == unseen[1]).float().mean()
print(f"Kept step {history.best_step}. Accuracy on unseen points: {accuracy:.1%}")
