"""Bounding the memory of a convolution that a module applies to all its steps as one batch."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

MAX_CHUNK_VALUES = 1 << 17  # in the input of one call


class ChunkedConvolutionMode(TorchFunctionMode):
    """Splits the batch of each convolution into chunks; the result is the same.

    In float64, torch copies the whole batch once per kernel position before it multiplies.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        batched_ndim = 4 if func is torch.conv2d else 3 if func is torch.conv1d else None
        if not (batched_ndim and args and args[0].ndim == batched_ndim):
            return func(*args, **kwargs)
        batch: Tensor = args[0]
        if batch.numel() <= MAX_CHUNK_VALUES or len(batch) == 1:
            return func(*args, **kwargs)
        chunk_size = max(1, MAX_CHUNK_VALUES // batch[0].numel())
        results = (func(chunk, *args[1:], **kwargs) for chunk in batch.split(chunk_size))
        first_result: Tensor = next(results)
        output = first_result.new_empty(len(batch), *first_result.shape[1:])
        output[:chunk_size] = first_result
        for output_chunk, result in zip(output.split(chunk_size)[1:], results, strict=True):
            output_chunk.copy_(result)
        return output
