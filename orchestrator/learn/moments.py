"""An optimizer's state as named tensors, for safetensors."""

from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor
from torch.optim import Optimizer


def moments_of(optimizer: Optimizer, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        f"{name}/{key}": value
        for name, weight in weights.items()
        for key, value in optimizer.state.get(weight, {}).items()
    }


def restore_moments(optimizer: Optimizer, weights: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    """`weights` are in the optimizer's order. Moments of other weights are passed over."""
    index = {name: number for number, name in enumerate(weights)}
    state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, value in saved.items():
        name, _, moment = key.rpartition("/")
        if name in index:
            state[index[name]][moment] = value.clone()  # it may be mapped from a checkpoint that will be deleted
    optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(state)})
