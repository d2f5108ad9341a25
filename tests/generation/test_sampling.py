import pytest
import torch

from afinar.generation.sampling import Sampling, draw


@pytest.mark.parametrize("like_transformers", [True, False])
def test_tokens_are_drawn_as_often_as_they_are_likely(like_transformers):
    logits = 2 * torch.tensor([0.01, 0.4, 0.02, 0.1, 0.3, 0.03]).log()
    sampling = Sampling(2.0, top_k=3, like_transformers=like_transformers)
    generator = torch.Generator().manual_seed(0)
    drawn = torch.stack([draw(logits, sampling, generator) for _ in range(2000)])
    shares = (drawn.bincount(minlength=6) / 2000).tolist()
    assert shares == pytest.approx([0, 0.5, 0, 0.125, 0.375, 0], rel=0.15)
