from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import nir_nav
from nir_nav.api.training import load_recipe
from nir_nav.errors import ModelError, NirnavError
from nir_nav.navigation.estimation.geometry import rotate_about_z
from nir_nav.navigation.io.simulator import NO_SENSOR_ERRORS
from nir_nav.navigation.training.data import DataSplit
from nir_nav.navigation.training.recipe import Augmentation, Recipe
from nir_nav.navigation.training.run import NavigationRun
from nir_nav.navigation.training.segments import WalkSampler
from nir_nav.training.checkpoint import Checkpoint
from nir_nav.training.run_directory import LAST_FILE_NAME

RECIPE = """
[front_end]
bands = [0.1]
[network]
kind = "lif"
tau_readout = 0.2
layers = [
    { size = 64, tau_syn = [0.06], tau_mem = [0.1] },
    { size = 32, tau_syn = [0.06], tau_mem = [0.1], direct = true },
]
[training]
rounds = 100
batch = 16
chunks = 2
chunk_seconds = 2
learning_rate = 0.03
input_density = 0.5
firing_rate = 0.2
validate_every = 50
"""


@pytest.fixture(scope="module")
def walks():
    return [nir_nav.simulate_walker(25.0, seed=seed) for seed in range(4)]


@pytest.fixture(scope="module")
def recipe_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "recipe.toml"
    path.write_text(RECIPE)
    return path


@pytest.fixture(scope="module")
def weights_path(recipe_path, walks, tmp_path_factory):
    return nir_nav.train(recipe_path, walks, tmp_path_factory.mktemp("run"))


def test_a_trained_network_generalizes_to_an_unseen_walk(weights_path):
    unseen_walk = nir_nav.simulate_walker(30.0, seed=9)
    error = nir_nav.evaluate(weights_path, unseen_walk).mean.error_1s
    assert error < 0.45  # zero velocity scores 0.9


def test_the_deployed_network_reproduces_the_validation_error(weights_path, walks):
    expected = Checkpoint.read(weights_path).history[-1]["error"]
    actual = nir_nav.evaluate(weights_path, walks[-1]).mean.error_1s
    assert actual == pytest.approx(expected, abs=1e-9)


def test_training_fits_a_correction_that_is_deployed_and_lowers_the_error(
    weights_path, walks, tmp_path
):
    changes = {"correction": {}, "training.rounds": 2, "training.learning_rate": 1e-9}
    recipe = Checkpoint.read(weights_path, Recipe).recipe.apply_changes(changes)
    corrected_path = nir_nav.train(recipe, walks, tmp_path, start_from=weights_path)
    assert len(nir_nav.convert(corrected_path).metadata.navigator["correction"]["gains"]) == 6
    before, after = (
        nir_nav.evaluate(path, walks[-1]).mean.error_1s for path in (weights_path, corrected_path)
    )
    assert after < before


def test_a_lead_in_warms_up_the_front_end_before_a_segment_starts(walks):
    front_end = nir_nav.FrontEnd(bands=(2.0,))
    cold, warm = (
        WalkSampler(walks, front_end, Augmentation(lead=lead), 50).draw_batch(
            np.random.default_rng(0), 16
        )
        for lead in (0, 40)  # longer than the walks, which are still used
    )
    assert cold.features.shape == warm.features.shape == (50, 16, 12)
    assert cold.features[0, :, 6:].std() < 0.3 * warm.features[0, :, 6:].std()


def test_the_input_weights_are_pruned_and_fine_tuning_keeps_the_mask(weights_path, walks, tmp_path):
    tuned_path = nir_nav.train(None, walks, tmp_path, start_from=weights_path, rounds=2)
    before, after = (Checkpoint.read(path).weights for path in (weights_path, tuned_path))
    for name in ("layers.0.feed.mantissa", "layers.1.direct.mantissa"):
        assert before[name].count_nonzero() / before[name].numel() == pytest.approx(0.5, abs=0.03)
        assert not after[name][before[name] == 0].any()
        assert not torch.equal(before[name], after[name])
    assert before["layers.1.feed.mantissa"].all()


def test_the_network_is_equivariant_to_a_90_degree_rotation(weights_path):
    network = Checkpoint.read(weights_path, Recipe).load_network()
    inputs = np.random.default_rng(0).normal(0, 0.5, (80, 1, 4, 3))
    outputs, rotated_outputs = (
        network.forward_sequence(torch.tensor(sequence).flatten(2))[0].detach().numpy()
        for sequence in (inputs, rotate_about_z(inputs, np.pi / 2))
    )
    assert np.abs(outputs).max() > 0.1
    np.testing.assert_allclose(rotated_outputs, rotate_about_z(outputs, np.pi / 2), atol=1e-3)


def test_an_interrupted_run_resumes_to_the_same_weights(weights_path, recipe_path, walks, tmp_path):
    split = DataSplit(walks[:3], walks[3:])
    interrupted = NavigationRun(Recipe.read_file(recipe_path), split, tmp_path).run_rounds()
    for _ in range(60):
        next(interrupted)
    interrupted.close()
    assert Checkpoint.read(tmp_path / LAST_FILE_NAME).history[-1]["round"] == 50
    nir_nav.train(tmp_path / "recipe.toml", walks, tmp_path)
    resumed, uninterrupted = (
        Checkpoint.read(directory / LAST_FILE_NAME) for directory in (tmp_path, weights_path.parent)
    )
    torch.testing.assert_close(resumed.weights, uninterrupted.weights, rtol=0, atol=0)


def create_distillation_recipe(weights_path, teachers):
    distillation = {"teachers": teachers, "share": 19, "learning_rate": 0.03}
    changes = {"training.rounds": 2, "training.validate_every": 20, "distillation": distillation}
    return Checkpoint.read(weights_path, Recipe).recipe.apply_changes(changes)


def test_distillation_fits_the_teachers_and_not_the_ground_truth(weights_path, walks, tmp_path):
    walks_with_negated_truth = [
        replace(walk, channels=walk.channels | {name: -walk.channels[name] for name in "xy"})
        for walk in walks[:3]
    ]
    split = DataSplit(walks_with_negated_truth, walks[3:])
    recipe = create_distillation_recipe(weights_path, [str(weights_path), str(weights_path.parent)])
    rows = [row for row in NavigationRun(recipe, split, tmp_path).run_rounds() if row]
    assert [row["round"] for row in rows] == [2, 20, 40]
    assert rows[-1]["error"] < 0.7 * rows[0]["error"]

    interrupted = NavigationRun(recipe, split, tmp_path / "interrupted").run_rounds()
    for _ in range(25):
        next(interrupted)
    interrupted.close()
    resumed = NavigationRun(recipe, split, tmp_path / "interrupted")
    assert resumed.trainer.completed_round_count == 20
    assert list(resumed.run_rounds())[-1] == rows[-1]


def test_a_teacher_of_another_front_end_is_refused_before_training(weights_path, walks, tmp_path):
    with pytest.raises(ModelError, match="teacher ronin-tcn has another front end"):
        nir_nav.train(
            create_distillation_recipe(weights_path, ["ronin-tcn"]), walks, tmp_path / "run"
        )
    assert not (tmp_path / "run").exists()


def test_fine_tuning_disables_distillation(walks, tmp_path):
    tuned_path = nir_nav.train(None, walks, tmp_path, start_from="lif-walk", rounds=1)
    assert load_recipe("lif-walk").distillation
    assert Checkpoint.read(tuned_path, Recipe).recipe.distillation is None


def test_fine_tuning_moves_a_version_1_checkpoint_onto_exact_products(walks, tmp_path):
    initial_path = Path(__file__).parents[2] / "stored/version-1.safetensors"
    tuned_path = nir_nav.train(None, walks, tmp_path, start_from=initial_path, rounds=2)
    before, after = (
        nir_nav.verify(path, walks[0], backend="native") for path in (initial_path, tuned_path)
    )
    assert before.silicon.different_spikes > 0
    assert (after.failures, after.silicon.different_spikes) == ([], 0)
    initial_error, tuned_error = (
        nir_nav.evaluate(path, walks[-1]).mean.error_1s for path in (initial_path, tuned_path)
    )
    assert tuned_error < 1.05 * initial_error


def test_fine_tuning_keeps_formats_that_have_exact_products(recipe_path):
    recipe = Recipe.read_file(recipe_path).apply_changes({"network.formats.input_scale": 8})
    assert recipe.derive_fine_tuning_recipe().number_formats == recipe.number_formats


def test_fine_tuning_refuses_another_architecture(weights_path, recipe_path, walks, tmp_path):
    recipe = Recipe.read_file(recipe_path).apply_changes({"network.tau_readout": 0.1})
    with pytest.raises(ModelError, match="another network or front end"):
        nir_nav.train(recipe, walks, tmp_path, start_from=weights_path)


def test_another_recipe_does_not_overwrite_a_run(weights_path, recipe_path, walks):
    with pytest.raises(NirnavError, match="a different recipe"):
        nir_nav.train(recipe_path, walks, weights_path.parent, rounds=7)


def test_a_misspelled_recipe_key_is_named_in_the_error(tmp_path, walks):
    (tmp_path / "recipe.toml").write_text(RECIPE + "learning_rat = 1\n")
    with pytest.raises(ModelError, match=r"training\.learning_rat"):
        nir_nav.train(tmp_path / "recipe.toml", walks, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_augmented_acceleration_integrates_to_the_true_velocity():
    front_end = nir_nav.FrontEnd(acceleration_unit=1, knee=1e6)
    augmentation = Augmentation(
        tilt=0, acceleration_bias=0, rate_bias=0, straightening=0.7, pauses=0.5
    )
    sampler = WalkSampler(
        [nir_nav.simulate_walker(60.0, errors=NO_SENSOR_ERRORS)], front_end, augmentation, 500
    )
    batch = sampler.draw_batch(np.random.default_rng(0), 16)
    velocity = (
        np.cumsum(rotate_about_z(batch.features[..., :2], batch.heading), axis=0) / front_end.rate
    )
    assert np.ptp(batch.true_outputs, axis=0).max() > 1
    np.testing.assert_allclose(
        velocity - velocity[0], batch.true_outputs - batch.true_outputs[0], atol=0.08
    )


def test_a_zoo_model_is_fine_tuned_from_its_own_weights(walks, tmp_path):
    tuned_path = nir_nav.train(None, walks, tmp_path, start_from="l2mu-imu", rounds=3)
    before, after = (
        nir_nav.evaluate(model, walks[-1]).mean.error_1s for model in ("l2mu-imu", tuned_path)
    )
    assert after != before
    assert after < 0.3


@pytest.mark.parametrize("model", ["spike-imu", "ronin-tcn"])
def test_the_float_networks_train(model, walks, tmp_path):
    network_changes = (
        {"network.channels": [16, 16]}
        if model == "ronin-tcn"
        else {"network.hidden": [16], "network.features": 16}
    )
    schedule_changes = {
        "rounds": 100,
        "batch": 8,
        "chunks": 3,
        "validate_every": 20,
        "learning_rate": 0.02,
        "encoder_learning_rate": 0.02,
        "fit_fusion": [],
    }
    recipe = load_recipe(model).apply_changes(
        network_changes | {f"training.{key}": value for key, value in schedule_changes.items()}
    )
    nir_nav.train(recipe, walks, tmp_path)
    first, *_, last = Checkpoint.read(tmp_path / LAST_FILE_NAME).history
    assert last["loss"] < 0.85 * first["loss"]
    with pytest.raises(NirnavError, match="cannot train on 'no-such-device'"):
        nir_nav.train(recipe, walks, tmp_path, device="no-such-device")


def test_a_search_resumes_and_is_shared_through_its_storage(walks, tmp_path):
    changes = {
        "training.rounds": 2,
        "training.batch": 2,
        "training.chunks": 1,
        "network.hidden": 16,
    }
    recipe = load_recipe("l2mu-imu").apply_changes(changes)
    storage = f"sqlite:///{tmp_path}/study.db"
    nir_nav.tune(recipe, walks, tmp_path / "first", trials=2, storage=storage)
    best_recipe_path = nir_nav.tune(recipe, walks, tmp_path / "second", trials=3, storage=storage)
    first, second = (pd.read_csv(tmp_path / name / "trials.csv") for name in ("first", "second"))
    assert (len(first), len(second)) == (2, 3)
    assert second.value[:2].tolist() == first.value.tolist()
    assert Recipe.read_file(best_recipe_path).network.theta == pytest.approx(
        second["params_network.theta"][second.value.idxmin()]
    )
    assert (tmp_path / "second/heat-map.png").exists()
    for trials in (1, 2):
        nir_nav.tune(recipe, walks, tmp_path / "local", trials=trials)
    assert len(pd.read_csv(tmp_path / "local/trials.csv")) == 2


def test_weight_decay_excludes_the_gains(walks, tmp_path):
    """A neuron needs its gain to reach its highest spike level."""
    recipe = load_recipe("spike-imu").apply_changes({"training.weight_decay": 0.5})
    trainer = NavigationRun(recipe, DataSplit(walks, walks[:1]), tmp_path).trainer
    gain = trainer.model.layers[0].gain
    weight = trainer.model.layers[0].feed.weight
    initial_gain = gain.detach().clone()
    initial_weight = weight.detach().clone()
    gain.grad = torch.zeros_like(gain)
    weight.grad = torch.zeros_like(weight)
    trainer.optimizer.update_parameters(lambda name: 1.0)
    assert torch.equal(gain, initial_gain)
    assert torch.allclose(weight, initial_weight / 2)
