"""`train -o` overwrites none of the user's files, and resumes only a run with the same inputs."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import nir_nav
from nir_nav.errors import DataError, ModelError, NirnavError
from nir_nav.navigation.training.data import DataSplit
from nir_nav.navigation.training.recipe import Recipe
from nir_nav.navigation.training.run import NavigationRun
from nir_nav.nn.number_formats import VERSION_1_FORMATS
from nir_nav.training.checkpoint import Checkpoint
from nir_nav.training.run_directory import LAST_FILE_NAME

RECIPE = """# the user's comment
[network]
kind = "lif"
tau_readout = 0.2
layers = [{ size = 16, tau_syn = [0.08], tau_mem = [0.08] }]
[training]
rounds = 4
batch = 2
chunks = 1
validate_every = 2
"""


def simulate_walks(first_seed):
    return [nir_nav.simulate_walker(10.0, seed=first_seed + index) for index in range(4)]


@pytest.fixture
def recipe_path(tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE)
    return tmp_path / "recipe.toml"


@pytest.mark.parametrize(("rounds", "resolved_name"), [(None, "recipe"), (2, "resolved-recipe")])
def test_the_recipe_file_is_not_overwritten(rounds, resolved_name, recipe_path, tmp_path):
    weights_path = nir_nav.train(recipe_path, simulate_walks(0), tmp_path, rounds=rounds)
    assert recipe_path.read_text() == RECIPE
    resolved_recipe = Recipe.read_file(tmp_path / f"{resolved_name}.toml")
    assert resolved_recipe == Checkpoint.read(weights_path, Recipe).recipe
    with pytest.raises(ModelError, match=rf"resume it with \S+/{resolved_name}.toml"):
        nir_nav.train(recipe_path, simulate_walks(0), tmp_path, rounds=3)


def test_a_run_resumes_only_on_its_own_data_and_initial_weights(recipe_path, tmp_path):
    initial_path, other_path = (
        nir_nav.train(recipe_path, simulate_walks(seed), tmp_path / str(seed)) for seed in (0, 9)
    )
    run_directory = tmp_path / "run"
    weights_path = nir_nav.train(
        recipe_path, simulate_walks(0), run_directory, start_from=initial_path
    )
    expected = weights_path.read_bytes()
    with pytest.raises(ModelError, match="a run on different data"):
        nir_nav.train(recipe_path, simulate_walks(50), run_directory)
    with pytest.raises(ModelError, match="did not start from the model in --from"):
        nir_nav.train(recipe_path, simulate_walks(0), run_directory, start_from=other_path)
    renamed = [replace(walk, name="moved.csv") for walk in simulate_walks(0)]
    for start_from in (None, initial_path):
        nir_nav.train(recipe_path, renamed, run_directory, start_from=start_from)
    assert weights_path.read_bytes() == expected


def test_a_checkpoint_without_provenance_resumes_only_if_unfinished(recipe_path, tmp_path):
    last_path = tmp_path / LAST_FILE_NAME

    def remove_provenance():
        replace(Checkpoint.read(last_path, Recipe), provenance=None).write(last_path)

    walks = simulate_walks(0)
    split = DataSplit(walks[:3], walks[3:])
    rounds = NavigationRun(Recipe.read_file(recipe_path), split, tmp_path).run_rounds()
    next(filter(None, rounds))
    rounds.close()
    remove_provenance()
    nir_nav.train(recipe_path, walks, tmp_path)
    assert Checkpoint.read(last_path).history[-1]["round"] == 4
    remove_provenance()
    with pytest.raises(ModelError, match="a finished run that does not record its data"):
        nir_nav.train(recipe_path, walks, tmp_path)


def rewrite_as_version_1(checkpoint_path):
    with safe_open(checkpoint_path, framework="pt") as file:
        header = json.loads(file.metadata()["nirnav"])
    del header["recipe"]["network"]["formats"]
    tensors = {name: tensor.clone() for name, tensor in load_file(checkpoint_path).items()}
    save_file(tensors, checkpoint_path, {"nirnav": json.dumps(header | {"version": 1})})


def test_a_run_of_format_version_1_resumes_in_its_own_number_formats(recipe_path, tmp_path):
    walks = simulate_walks(0)
    recipe = Recipe.read_file(recipe_path).replace_formats(VERSION_1_FORMATS)
    nir_nav.train(recipe, walks, tmp_path / "uninterrupted")
    rounds = NavigationRun(recipe, DataSplit(walks[:3], walks[3:]), tmp_path).run_rounds()
    next(filter(None, rounds))
    rounds.close()
    for checkpoint_path in tmp_path.glob("*.safetensors"):
        rewrite_as_version_1(checkpoint_path)
    (tmp_path / "resolved-recipe.toml").unlink(missing_ok=True)

    other_recipe = recipe.apply_changes({"network.formats": {"input_scale": 16}})
    with pytest.raises(ModelError, match=r"resume it with \S+/recipe.toml"):
        nir_nav.train(other_recipe, walks, tmp_path)
    for _ in range(2):  # the second call reads the checkpoint that the first has written
        nir_nav.train(recipe_path, walks, tmp_path)
    resumed, expected = (
        Checkpoint.read(directory / LAST_FILE_NAME, Recipe)
        for directory in (tmp_path, tmp_path / "uninterrupted")
    )
    assert (resumed.recipe, resumed.history) == (recipe, expected.history)
    torch.testing.assert_close(resumed.weights, expected.weights, rtol=0, atol=0)


def test_a_study_resumes_only_on_its_own_data(recipe_path, tmp_path):
    nir_nav.tune(recipe_path, simulate_walks(0), tmp_path / "study", trials=1)
    with pytest.raises(NirnavError, match="on different data"):
        nir_nav.tune(recipe_path, simulate_walks(50), tmp_path / "study", trials=1)


def test_validation_data_shorter_than_the_window_is_refused(recipe_path, tmp_path):
    recipe = Recipe.read_file(recipe_path).apply_changes({"training.validation_window": 30})
    with pytest.raises(DataError, match=r"true positions 30 s apart .* lasts 10 s"):
        nir_nav.train(recipe, simulate_walks(0), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_validation_error_of_nan_stops_training_and_keeps_the_best_weights(recipe_path, tmp_path):
    recipe = Recipe.read_file(recipe_path).apply_changes(
        {"network": {"kind": "tcn", "channels": [8]}}
    )
    recipe = recipe.apply_changes({"training.symmetric": False})
    walks = simulate_walks(0)
    run = NavigationRun(recipe, DataSplit(walks[:3], walks[3:]), tmp_path)
    rounds = run.run_rounds()
    first_row = next(filter(None, rounds))
    with torch.no_grad():
        next(run.trainer.model.parameters()).fill_(torch.nan)
    with pytest.raises(ModelError, match="validation error is nan after round 4"):
        list(rounds)
    assert Checkpoint.read(tmp_path / "weights.safetensors").history == [first_row]
