"""nirnav and its peers, all timed in the same run. Use an otherwise idle machine.

python benchmarks/speed.py DATA [--only native lava training stages commands streaming]

`--only long [--hours 1 10]` verifies that much data, which takes several minutes per hour.
"""

import math
import os
import time
import warnings
from functools import cache
from itertools import starmap

import networks
import numpy as np
import peers
import torch
from common import measure_seconds, parse_arguments, print_table
from paths import benchmark_commands, benchmark_stages, benchmark_streaming, benchmark_verification

from nir_nav.api.models import load_model
from nir_nav.api.training import load_recipe
from nir_nav.backends.registry import create_backend
from nir_nav.deployment.compilation import quantize_model
from nir_nav.frontends.nir.dialects import Dialect
from nir_nav.nn.torch_state import use_single_thread

BATCH_SIZE = 32
CONVOLUTIONAL_GRAPH_PATH = "nir-paper/cnn_sinabs.nir"
RANDOM_LAYER_SHAPES = ((128, 1.0), (512, 1.0), (2048, 0.02))  # size, density
RANDOM_FIRING_RATES = (0.05, 0.15)
MIN_STEP_COUNT = 4
TIMING_DURATION_S = 0.25  # of each of three timings, of which the fastest is reported
TRAINING_LAYER_SIZES = (64, 128, 256)
TRAINING_STEP_COUNT = 150
TRAINING_SEQUENCE_COUNT = 12  # distinct sequences, which are repeated to fill a batch


def measure_throughput(run_steps, max_step_count):
    """Return the steps per second of `run_steps(step_count)`, which is sized to the duration."""
    step_count = MIN_STEP_COUNT
    max_throughput = 0.0
    run_steps(step_count)
    for _ in range(4):
        start_time = time.perf_counter()
        run_steps(step_count)
        throughput = step_count / (time.perf_counter() - start_time)
        max_throughput = max(max_throughput, throughput)
        step_count = int(np.clip(throughput * TIMING_DURATION_S, MIN_STEP_COUNT, max_step_count))
    return max_throughput


def measure_torch_throughput(runner, inputs, batch_size):
    """Return sample-steps per second, on one thread or on all, whichever is faster."""
    x = torch.tensor(inputs[:1000], dtype=torch.float32)[:, None].repeat(1, batch_size, 1)

    def run_steps(step_count):
        runner(x[:step_count])

    with torch.no_grad():
        multithreaded = measure_throughput(run_steps, len(x))
        with use_single_thread():
            return batch_size * max(multithreaded, measure_throughput(run_steps, len(x)))


def measure_native_throughput(program, inputs, batch_size):
    executable = create_backend("native").compile_program(program)
    tiled_inputs = np.tile(inputs, (max(1, 3_000_000 // inputs.size), 1))

    def run_steps(step_count):
        executable.run_batch([tiled_inputs[:step_count]] * batch_size)

    return batch_size * measure_throughput(run_steps, len(tiled_inputs))


def measure_lava_throughput(program, inputs, batch_size):
    """Time from the first step until the output is read; as for the plain build, not start-up."""
    start_time = None
    untimed_step_count = 0

    def start_timer(step_count):
        nonlocal start_time, untimed_step_count
        if step_count and start_time is None:
            start_time = time.perf_counter()
            untimed_step_count = step_count

    executable = create_backend("lava-sim").compile_program(program)
    executable.run_batch([inputs] * batch_size, on_steps=start_timer)
    return (batch_size * len(inputs) - untimed_step_count) / (time.perf_counter() - start_time)


@cache
def create_stack_cases():
    """Return each LayerStack with its quantized program."""
    stacks = [networks.load_lif_walk_stack()]
    stacks += [
        networks.create_random_stack(size, firing_rate, density)
        for size, density in RANDOM_LAYER_SHAPES
        for firing_rate in RANDOM_FIRING_RATES
    ]
    return [(stack, quantize_model(stack.create_model(), [stack.inputs])) for stack in stacks]


def load_zoo_case(model_name):
    """Return the model, its quantized program and its inputs."""
    model = load_model(model_name)
    return model, quantize_model(model), networks.simulate_features(model_name)


def load_convolutional_case(path):
    """Return the graph's name, its quantized program and its inputs."""
    input_size = math.prod(peers.CONVOLUTIONAL_INPUT_SHAPE)
    inputs = 1.0 * (np.random.default_rng(0).random((200, input_size)) < 0.02)
    return (
        path.stem,
        quantize_model(load_model(path, dt=1, dialect=Dialect(name="nir")), [inputs]),
        inputs,
    )


def compute_native_row(name, program, inputs, runners):
    """runners: the peers. The first is that of the Norse column."""
    single_throughput = measure_native_throughput(program, inputs, 1)
    batched_throughput = measure_native_throughput(program, inputs, BATCH_SIZE)
    peer_throughputs = [measure_torch_throughput(runner, inputs, 1) for runner in runners]
    batched_peer_throughput = max(
        measure_torch_throughput(runner, inputs, BATCH_SIZE) for runner in runners
    )
    norse_throughput = peer_throughputs[0]
    speedups = (
        single_throughput / norse_throughput,
        single_throughput / max(peer_throughputs),
        batched_throughput / batched_peer_throughput,
    )
    return format_row(name, program, inputs, (single_throughput, norse_throughput), speedups)


def format_row(name, program, inputs, throughputs, speedups):
    return (
        name,
        f"{networks.measure_firing_rate(program, inputs):.0%}",
        *(f"{throughput:,.0f}" for throughput in throughputs),
        *(f"{speedup:.1f}" for speedup in speedups),
    )


def generate_native_rows(data_directory):
    for stack, program in create_stack_cases():
        runners = [peers.create_norse_runner(stack), peers.create_snntorch_runner(stack)]
        if stack.is_sparse:
            runners.append(peers.create_sparse_norse_runner(stack))
        yield compute_native_row(stack.name, program, stack.inputs, runners)
    for model, program, inputs in map(load_zoo_case, ("l2mu-imu", "l2mu-rover")):
        runners = [
            peers.create_program_runner(model.float_program, create_cell)
            for create_cell in (peers.create_norse_lif, peers.create_snntorch_lif)
        ]
        yield compute_native_row(model.name, program, inputs, runners)
    model, program, inputs = load_zoo_case("spike-imu")
    runners = [model.load_source().module.forward_sequence]  # no other framework has its cells
    yield compute_native_row(model.name, program, inputs, runners)
    path = data_directory / CONVOLUTIONAL_GRAPH_PATH
    runners = [
        peers.create_convolutional_runner(path, create_cell)
        for create_cell in (peers.create_norse_if, peers.create_snntorch_if)
    ]
    yield compute_native_row(*load_convolutional_case(path), runners)


def benchmark_native(options):
    print_table(
        f"native: steps a second on one stream, and times as fast (batched: {BATCH_SIZE} streams "
        f"on all cores)",
        ("network", "firing", "native", "Norse", "x Norse", "x fastest peer", "x fastest, batched"),
        generate_native_rows(options.data),
    )


def compute_lava_row(name, program, inputs):
    max_size = max(population.size for population in program.spiking_populations)
    plain_stepping, plain_reading = peers.measure_plain_lava_throughputs(
        program, inputs[: 80_000 // max_size + 60]
    )
    tiled_inputs = np.resize(inputs, (800_000 // max_size + 1000, inputs.shape[1]))
    single_throughput = measure_lava_throughput(program, tiled_inputs, 1)
    batched_throughput = measure_lava_throughput(program, tiled_inputs[: len(tiled_inputs) // 3], 8)
    throughputs = (single_throughput, plain_stepping, plain_reading)
    speedups = (
        single_throughput / plain_stepping,
        single_throughput / plain_reading,
        batched_throughput / single_throughput,
    )
    return format_row(name, program, inputs, throughputs, speedups)


def generate_lava_rows(data_directory):
    cases = [(stack.name, program, stack.inputs) for stack, program in create_stack_cases()]
    for model, program, inputs in map(load_zoo_case, ("l2mu-imu", "l2mu-rover")):
        cases.append((model.name, program, inputs))
    cases.append(load_convolutional_case(data_directory / CONVOLUTIONAL_GRAPH_PATH))
    yield from starmap(compute_lava_row, cases)


def benchmark_lava(options):
    print_table(
        "lava-sim, with its output read: steps a second, and times as fast",
        (
            "network",
            "firing",
            "lava-sim",
            "plain, stepping",
            "plain, read",
            "x stepping",
            "x read",
            "8 recordings, x one",
        ),
        generate_lava_rows(options.data),
    )


def create_untrained_case(size, inputs):
    """Return a newly initialized network of three layers, and a LayerStack of its weights."""
    layer_settings = [{"size": size, "tau_syn": [0.08], "tau_mem": [0.1]}] * 3
    recipe = load_recipe("lif-walk").apply_changes({"network.layers": layer_settings})
    network = recipe.build_network()
    layer_tensors = [
        (*layer.feed.compute_affine(), layer.feedback.compute_affine()[0])
        for layer in network.layers
    ]
    layers = [[tensor.detach().numpy() for tensor in tensors] for tensors in layer_tensors]
    return network, networks.LayerStack(f"3 x {size}", layers, inputs, tau_syn=0.08)


def measure_training_throughput(compute_outputs):
    """Return the sample-steps per second of the fastest of six forward and backward passes."""
    seconds = min(
        measure_seconds(lambda: compute_outputs().square().mean().backward()) for _ in range(6)
    )
    return BATCH_SIZE * TRAINING_STEP_COUNT / seconds


def compute_training_row(network, stack):
    norse_runner = peers.create_norse_runner(stack, is_trainable=True)
    inputs = torch.tensor(stack.inputs[: TRAINING_STEP_COUNT * TRAINING_SEQUENCE_COUNT])
    sequences = inputs.split(TRAINING_STEP_COUNT)
    x = torch.stack(
        [sequences[index % TRAINING_SEQUENCE_COUNT] for index in range(BATCH_SIZE)], dim=1
    )
    norse_multithreaded = measure_training_throughput(lambda: norse_runner(x.float()))
    with use_single_thread():
        throughput = measure_training_throughput(lambda: network.forward_sequence(x)[0])
        norse_single_threaded = measure_training_throughput(lambda: norse_runner(x.float()))
    norse_throughput = max(norse_multithreaded, norse_single_threaded)
    speedup = throughput / norse_throughput
    return stack.name, f"{throughput:,.0f}", f"{norse_throughput:,.0f}", f"{speedup:.1f}"


def benchmark_training(options):
    pretrained_stack = networks.load_lif_walk_stack()
    cases = [(load_model("lif-walk").load_source().module, pretrained_stack)]
    cases += [create_untrained_case(size, pretrained_stack.inputs) for size in TRAINING_LAYER_SIZES]
    print_table(
        f"Training, forward and backward, batch {BATCH_SIZE} of {TRAINING_STEP_COUNT} steps: "
        f"sample-steps a second",
        ("network", "quantization-aware, one core", "Norse in float, its best", "x Norse"),
        starmap(compute_training_row, cases),
    )


DEFAULT_BENCHMARKS = {
    "native": benchmark_native,
    "lava": benchmark_lava,
    "training": benchmark_training,
    "stages": benchmark_stages,
    "commands": benchmark_commands,
    "streaming": benchmark_streaming,
}
BENCHMARKS = DEFAULT_BENCHMARKS | {"long": benchmark_verification}


def run_benchmarks():
    options = parse_arguments(
        __doc__,
        only={"nargs": "+", "choices": BENCHMARKS, "default": DEFAULT_BENCHMARKS},
        hours={"type": float, "nargs": "+", "default": [1, 10]},
    )
    warnings.simplefilter("ignore")
    print(f"{os.cpu_count()} cores, torch {torch.__version__}")
    for name in options.only:
        BENCHMARKS[name](options)


if __name__ == "__main__":
    run_benchmarks()
