"""What the jobs that train on several ranks have in common."""

import torch.distributed as dist


def mean_over_ranks(loss):
    total = loss.detach().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def update(loss, optimizer, scheduler):
    """Takes one step of a plain PyTorch loop, and returns the mean of the ranks' losses."""
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    return mean_over_ranks(loss)
