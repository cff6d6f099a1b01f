"""The baselines as one would write them into a plain loop, on rotated MNIST with a buffer of 1,000 images."""

import copy
import time

import torch
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils import parameters_to_vector

from benchmarks.baselines import mlp, rotated

BATCH, IMAGES = 128, 60_000


def loop(method, steps, evaluates):
    """Seconds a step, with each task's own end included."""
    (train_x, train_y), (test_x, test_y) = rotated("train", 3), rotated("test", 3)
    test_sets = [(x[:2000], y[:2000]) for x, y in zip(test_x.chunk(3), test_y.chunk(3), strict=True)]
    network, curves, springs, teacher = mlp(400), [], [], None
    weights, stored = [*network.parameters()], torch.zeros(len(train_y), 10)
    optimizer, start = torch.optim.SGD(weights, lr=0.05), time.perf_counter()
    for task in range(3):
        buffer, batches = torch.randperm(IMAGES * task)[:1000], []
        for _ in range(steps // 3):
            batches = batches or list((IMAGES * task + torch.randperm(IMAGES)).split(BATCH)[:-1])
            new, old = batches.pop(), buffer[torch.randperm(len(buffer))[: BATCH * task]]
            both, reference = torch.cat([new, old]), None
            if method == "AGEM":
                if task:
                    gradients = torch.autograd.grad(cross_entropy(network(train_x[old]), train_y[old]), weights)
                    reference = parameters_to_vector(gradients)
                loss = cross_entropy(network(train_x[new]), train_y[new])
            else:
                inputs, labels = train_x[both], train_y[both]
                logits = network(inputs)
                loss = _loss(method, logits, labels, stored, new, old)
                if teacher is not None:
                    with torch.no_grad():
                        recorded = (teacher(inputs) / 2).softmax(1)
                    loss = loss + cross_entropy(logits / 2, recorded)
                for stiffness, rest, own in springs:
                    loss = loss + 50 * (stiffness * (own - rest) ** 2).sum()
            optimizer.zero_grad()
            loss.backward()
            if reference is not None and (dot := parameters_to_vector(one.grad for one in weights) @ reference) < 0:
                factor = float(dot / (reference @ reference))
                for one, gradient in zip(weights, gradients, strict=True):
                    one.grad.sub_(gradient, alpha=factor)
            optimizer.step()
            with torch.no_grad():
                curves += [(network(x).argmax(1) == y).float().mean().item() for x, y in test_sets if evaluates]
        if method == "LwF":
            teacher = copy.deepcopy(network)
        if method == "EWC" and task < 2:
            fisher = _fisher(network, train_x[IMAGES * task + torch.randperm(IMAGES)[:1000]])
            springs += [(own, one.detach().clone(), one) for own, one in zip(fisher, weights, strict=True)]
    return (time.perf_counter() - start) / steps


def _loss(method, logits, labels, stored, new, old):
    if method == "DERpp":
        stored[new], middle = logits[:BATCH].detach(), BATCH + len(old) // 2
        loss = cross_entropy(logits[:BATCH], labels[:BATCH])
        if not len(old):
            return loss
        matched = mse_loss(logits[BATCH:middle], stored[old[: len(old) // 2]])
        return loss + 0.1 * matched + 0.5 * cross_entropy(logits[middle:], labels[middle:])
    if method in ("ER", "ERACE"):
        own = logits[:BATCH]
        if method == "ERACE":
            own = own.masked_fill(~torch.isin(torch.arange(10), labels[:BATCH]), -torch.inf)
        replayed = cross_entropy(logits[BATCH:], labels[BATCH:]) if len(old) else 0
        return (cross_entropy(own, labels[:BATCH]) + replayed) / 2
    return cross_entropy(logits, labels)


def _fisher(network, images):
    total = [torch.zeros_like(one) for one in network.parameters()]
    for image in images.split(1):
        logits = network(image)
        loss = cross_entropy(logits, logits.detach().softmax(1).multinomial(1)[0])
        for own, gradient in zip(total, torch.autograd.grad(loss, [*network.parameters()]), strict=True):
            own.addcmul_(gradient, gradient, value=1 / len(images))
    return total
