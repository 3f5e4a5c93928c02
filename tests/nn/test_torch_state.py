"""The performance settings change no result, and are restored when their context exits."""

from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import pytest
import torch
from graphs import create_noise
from norse_models import MODELS
from threadpoolctl import threadpool_info

import nir_nav
from nir_nav.api.training import load_recipe
from nir_nav.nn.torch_state import ONEDNN_PRODUCTS, use_single_thread
from nir_nav.training.checkpoint import Checkpoint


def test_onednn_products_keep_single_precision_and_restore_the_setting():
    left, right = torch.randn(2, 300, 300, generator=torch.Generator().manual_seed(0))
    with ONEDNN_PRODUCTS:
        product = left @ right
    assert (product - left.double() @ right.double()).abs().max() < 1e-3  # bfloat16 gives 0.1
    assert torch.get_float32_matmul_precision() == "highest"


def read_global_state():
    new_thread_count = ThreadPoolExecutor(1).submit(torch.get_num_threads).result()
    return {
        "dtype": torch.get_default_dtype(),
        "thread counts": (torch.get_num_threads(), new_thread_count),
        "BLAS": [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"],
        "precision": torch.backends.mkldnn.matmul.fp32_precision,
        "generator": torch.get_rng_state().tolist(),
        "gradients": torch.is_grad_enabled(),
        "call": torch.nn.Module.__call__,
    }


@pytest.fixture
def three_threads():
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


@pytest.mark.usefixtures("three_threads")
def test_the_thread_that_enters_first_may_also_exit_first():
    expected = read_global_state()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        contexts = {first: use_single_thread(), second: use_single_thread()}
        for thread, context in contexts.items():
            thread.submit(context.__enter__).result()
        assert set(read_global_state()["BLAS"]) <= {1}
        for thread, context in contexts.items():
            thread.submit(context.__exit__, None, None, None).result()
        assert [thread.submit(torch.get_num_threads).result() for thread in contexts] == [3, 3]
        assert read_global_state() == expected


@pytest.mark.usefixtures("three_threads")
def test_concurrent_calls_leave_the_global_state_unchanged(tmp_path):
    source_path = tmp_path / "net.py"
    source_path.write_text(
        "from norse_models import MODELS\ndef build(): return MODELS['Skip'][0]()"
    )
    modules = [MODELS[name][0]() for name in ("Skip", "LoopOverTime", "recurrent_cell")]
    recipe = load_recipe("l2mu-imu", 2).apply_changes({"training.batch": 2, "training.chunks": 1})
    walks = [nir_nav.simulate_walker(25.0, seed=seed) for seed in range(4)]
    calls = [
        *(partial(nir_nav.convert, module) for module in modules),
        *(partial(nir_nav.train, recipe, walks, tmp_path / name) for name in "ab"),
        partial(nir_nav.verify, f"{source_path}:build", create_noise(60, 5), backend="native"),
        partial(nir_nav.convert, "l2mu-imu"),
    ]
    expected = read_global_state()
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(call) for call in calls]
        while wait(futures, timeout=0.002).not_done:
            assert torch.zeros(1).dtype == torch.float32
        results = [future.result() for future in futures]
        assert set(pool.map(lambda _: torch.get_num_threads(), range(20))) == {3}
    assert read_global_state() == expected
    first_weights, second_weights = (Checkpoint.read(path).weights for path in results[3:5])
    torch.testing.assert_close(first_weights, second_weights, rtol=0, atol=0)
