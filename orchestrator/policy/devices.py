"""Hand numbers to the model's device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def to_device(values: Any, device: torch.device, dtype: Any = np.int64) -> Tensor:
    """A plain copy would first wait for the device to finish its work."""
    return torch.from_numpy(np.ascontiguousarray(values, dtype=dtype)).to(device, non_blocking=True)
