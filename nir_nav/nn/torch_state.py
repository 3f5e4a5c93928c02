"""Temporary changes to torch's process-wide state, which are safe to overlap between threads."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from threadpoolctl import ThreadpoolController

_random_state_lock = threading.RLock()


class _SharedContext[T]:
    """A context that the first of several overlapping users enters and the last one exits.

    If each saved and restored separately, a later user would restore an earlier user's setting.
    """

    def __init__(self, create_context: Callable[[], AbstractContextManager[T]]) -> None:
        self._create_context = create_context
        self._lock = threading.Lock()
        self._stack = ExitStack()
        self._user_count = 0

    def __enter__(self) -> T:
        with self._lock:
            if not self._user_count:
                self._value = self._stack.enter_context(self._create_context())
            self._user_count += 1
            return self._value

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                self._stack.close()


@contextmanager
def _limit_blas_threads() -> Iterator[int]:
    """Yield torch's thread count from before any thread changed it."""
    # Only the thread that limited OpenBLAS can restore it, and the last user may be another.
    with ThreadPoolExecutor(1) as executor:
        controller = ThreadpoolController().select(user_api="blas")
        limiter = executor.submit(controller.limit, limits=1).result()
        try:
            yield torch.get_num_threads()
        finally:
            executor.submit(limiter.restore_original_limits).result()


_blas_limit = _SharedContext(_limit_blas_threads)
_thread_state = threading.local()


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Limit torch and BLAS to one thread. A step's products are too small to parallelize: threads
    that spin-wait gain nothing on an idle machine, and are a hundred times slower on a busy one.
    """
    # torch keeps a count for each thread, and starts a new thread with the count last set.
    with _blas_limit as thread_count:
        is_nested = getattr(_thread_state, "is_limited", False)
        _thread_state.is_limited = True
        torch.set_num_threads(1)
        try:
            yield
        finally:
            _thread_state.is_limited = is_nested
            torch.set_num_threads(1 if is_nested else thread_count)


@contextmanager
def _enable_onednn_products() -> Iterator[None]:
    """On the CPU, multiply matrices with oneDNN: on AMD's it is up to four times as fast as MKL.

    Only fp32_precision = "bf16" selects it, so that is reverted if this CPU does round to bfloat16.
    """
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    original_precision = matmul.fp32_precision
    matrix = torch.linspace(1, 2, 256 * 256, dtype=torch.float32).view(256, 256)
    matmul.fp32_precision = "bf16"
    try:
        if not torch.equal(matrix @ torch.eye(256, dtype=torch.float32), matrix):
            matmul.fp32_precision = original_precision
        yield
    finally:
        matmul.fp32_precision = original_precision


ONEDNN_PRODUCTS = _SharedContext(_enable_onednn_products)


@contextmanager
def isolate_random_state(seed: int | None = None, device: str = "cpu") -> Iterator[None]:
    """Restore the default generators of the CPU and `device` afterwards; one thread at a time."""
    torch_device = torch.device(device)
    cuda_devices = [torch_device] if torch_device.type == "cuda" else []
    with _random_state_lock, torch.random.fork_rng(cuda_devices):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            for cuda_device in cuda_devices:
                with torch.cuda.device(cuda_device):
                    torch.cuda.manual_seed(seed)
        yield
