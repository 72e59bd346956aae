import torch

from rgbwfuse import build_network


def build_perturbed_network(name, std=0.03):
    """Return a network with perturbed weights. An untrained one is the identity, which would hide most errors."""
    torch.manual_seed(0)
    network = build_network(name)
    for parameter in network.parameters():
        parameter.data += std * torch.randn_like(parameter)
    return network
