"""The paper's MINE bottleneck in eager PyTorch, with one critic and one model step per batch."""

import math
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional


class TorchBottleneck:
    def __init__(self, input_dim: int, width: int, latent_dim: int, beta: float = 0.01) -> None:
        torch.set_flush_denormal(True)  # XLA also flushes denormals, which are very slow.
        self.encoder = nn.Sequential(
            nn.Linear(input_dim, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, 2 * latent_dim),
        )
        self.decoder = nn.Linear(latent_dim, 10)
        self.critic = nn.ModuleList(
            [nn.Linear(input_dim + latent_dim, 512), nn.Linear(512, 512), nn.Linear(512, 1)]
        )
        self.optimizer = torch.optim.Adam([*self.encoder.parameters(), *self.decoder.parameters()])
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), 2e-4)
        self.beta = beta
        self.log_average = torch.zeros(())

    def _sample_code(self, x: torch.Tensor) -> torch.Tensor:
        mean, raw_stddev = self.encoder(x).chunk(2, dim=1)
        return mean + functional.softplus(raw_stddev) * torch.randn_like(mean)

    def _compute_mine_objective(self, x: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
        hidden = torch.cat([x.repeat(2, 1), torch.cat([z, z.roll(1, 0)])], dim=1)
        for layer, stddev in zip(self.critic, (0.3, 0.5, 0.5), strict=True):
            hidden = layer(hidden + stddev * torch.randn_like(hidden))
            hidden = hidden if layer is self.critic[-1] else functional.elu(hidden)
        joint, marginal = hidden[:, 0].chunk(2)
        log_partition = marginal.logsumexp(0) - math.log(len(x))
        self.log_average = torch.logaddexp(
            self.log_average + math.log(0.99), log_partition.detach() + math.log(0.01)
        )
        return joint.mean() - torch.exp(log_partition - self.log_average)

    def time_epoch(self, x: np.ndarray, y: np.ndarray, batch_size: int) -> float:
        """Train for one epoch, and return its duration in seconds."""
        inputs = torch.from_numpy(x)
        labels = torch.from_numpy(y).long()
        start_time = time.perf_counter()
        for indices in torch.randperm(len(x)).split(batch_size):
            batch = inputs[indices]
            with torch.no_grad():
                z = self._sample_code(batch)
            self.critic_optimizer.zero_grad()
            (-self._compute_mine_objective(batch, z)).backward()
            self.critic_optimizer.step()
            self.optimizer.zero_grad()
            self.critic.requires_grad_(False)
            z = self._sample_code(batch)
            task_loss = functional.cross_entropy(self.decoder(z), labels[indices])
            (task_loss + self.beta * self._compute_mine_objective(batch, z)).backward()
            self.critic.requires_grad_(True)
            self.optimizer.step()
        return time.perf_counter() - start_time
