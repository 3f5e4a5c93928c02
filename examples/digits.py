"""Train a recurrent spiking classifier in Norse, convert it, and read its accuracy on Lava.

    pip install scikit-learn
    python examples/digits.py [OUTPUT_DIRECTORY]

The network reads each 8 x 8 image of scikit-learn's digits one row at a time, so it has to remember
the earlier rows. To use your own classifier, replace `load_splits` and `create_network`.
"""

import argparse
from pathlib import Path

import norse.torch as norse
import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch.utils.data import DataLoader, TensorDataset

import nir_nav

STEPS_PER_ROW = 3
BLANK_STEP_COUNT = 4  # after the last row, so that it reaches the output
HIDDEN_SIZE = 256
EPOCH_COUNT = 35
LEARNING_RATE = 3e-2
RECURRENT_LEARNING_RATE = 5e-4  # large recurrent weights make the gradient explode
INPUT_NOISE_STD = 0.1  # in training only


def load_splits() -> tuple[TensorDataset, TensorDataset, TensorDataset]:
    """Return the training, validation and test splits. A sample is ((steps, 8), label)."""
    digits = load_digits()
    rows = np.repeat(digits.images / 16, STEPS_PER_ROW, axis=1)
    inputs = torch.tensor(np.pad(rows, ((0, 0), (0, BLANK_STEP_COUNT), (0, 0)))).float()
    labels = torch.tensor(digits.target)
    indices = np.arange(len(labels))
    rest, test = train_test_split(indices, test_size=0.25, stratify=labels, random_state=0)
    training, validation = train_test_split(
        rest, test_size=0.2, stratify=labels[rest], random_state=0
    )
    return tuple(TensorDataset(inputs[part], labels[part]) for part in (training, validation, test))


def create_network() -> torch.nn.Module:
    neuron = norse.LIFParameters(
        tau_mem_inv=torch.tensor(250.0),
        tau_syn_inv=torch.tensor(250.0),
        v_th=torch.tensor(0.5),
    )
    return norse.SequentialState(
        norse.LIFRecurrentCell(8, HIDDEN_SIZE, neuron),
        torch.nn.Linear(HIDDEN_SIZE, 10, bias=False),
        norse.LICell(),
    )


def compute_scores(network: torch.nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    """Map (batch, steps, 8) to (batch, 10): the mean output voltages over time."""
    state = None
    outputs = []
    for step_inputs in inputs.unbind(1):
        voltages, state = network(step_inputs, state)
        outputs.append(voltages)
    return torch.stack(outputs).mean(0)


def train_network(network: torch.nn.Module, training: TensorDataset, epoch_count: int) -> None:
    loader = DataLoader(training, batch_size=64, shuffle=True)
    groups = [
        {"params": weights, "lr": RECURRENT_LEARNING_RATE if "recurrent" in name else LEARNING_RATE}
        for name, weights in network.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epoch_count * len(loader))
    for _ in range(epoch_count):
        for inputs, labels in loader:
            scores = compute_scores(network, inputs + INPUT_NOISE_STD * torch.randn_like(inputs))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores, labels, label_smoothing=0.1).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            schedule.step()


@torch.no_grad()
def measure_accuracy(network: torch.nn.Module, split: TensorDataset) -> float:
    inputs, labels = split.tensors
    return (compute_scores(network, inputs).argmax(1) == labels).double().mean().item()


def run_example(output_directory: Path, epoch_count: int = EPOCH_COUNT, seed: int = 0) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    training, validation, test = load_splits()
    network = create_network()
    train_network(network, training, epoch_count)
    # Choose settings by this figure. The test split is read once, below.
    print(f"Validation accuracy in Norse: {measure_accuracy(network, validation):.2%}")

    output_directory.mkdir(parents=True, exist_ok=True)
    model_path = output_directory / "digits.nir"
    nir_nav.convert(network, model_path, calibrate=training, readout="mean", progress=True)
    result = nir_nav.evaluate(
        model_path,
        test,
        backend="lava-sim",
        report=output_directory / "report.html",
        json=output_directory / "report.json",
        progress=True,
    )
    print(f"Test accuracy in Norse: {measure_accuracy(network, test):.2%}")
    for side, scores in result.scores.items():
        print(f"Test accuracy, {side}: {scores['accuracy']:.2%}")
    print(f"{len(result.changed_samples)} of {result.samples} samples change their class")

    # For the command line: nirnav verify digits.nir test.npz
    inputs, labels = test.tensors
    np.savez(output_directory / "test.npz", inputs=inputs, labels=labels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output_directory", nargs="?", type=Path, default=Path("digits"))
    parser.add_argument("--epoch-count", type=int, default=EPOCH_COUNT)
    parser.add_argument("--seed", type=int, default=0)
    run_example(**vars(parser.parse_args()))
