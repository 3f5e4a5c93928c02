"""A resumable hyperparameter search with Optuna, which several workers can share."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from nir_nav.errors import NirnavError, summarize_exception


class Search:
    """identity: names the study, so that another search cannot join it by mistake.

    storage_url: a database; without it, the study is a file in `directory`.
    """

    def __init__(
        self, identity: str, data_sha256: str, directory: Path, storage_url: str | None
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            self.study = optuna.create_study(
                storage=storage_url
                or JournalStorage(JournalFileBackend(str(directory / "study.log"))),
                sampler=optuna.samplers.TPESampler(constant_liar=True),
                study_name=f"nirnav-{hashlib.sha256(identity.encode()).hexdigest()[:12]}",
                load_if_exists=True,
            )
        except Exception as error:  # each database driver has its own exception classes
            raise NirnavError(
                f"cannot open the study ({summarize_exception(error)}); check --storage"
            ) from error
        if self.study.user_attrs.get("data_sha256", data_sha256) != data_sha256:
            raise NirnavError(
                f"the study in {'--storage' if storage_url else directory} is of this recipe on "
                f"different data; choose another output directory or --storage"
            )
        self.study.set_user_attr("data_sha256", data_sha256)

    def run_trials(
        self,
        space: dict[str, BaseDistribution],
        first_parameters: dict[str, Any],
        compute_error: Callable[[dict[str, Any]], float],
        trial_count: int,
    ) -> Iterator[tuple[int, float]]:
        """Yield the number and error of each trial that this worker completes, until all workers
        together have completed `trial_count`.
        """
        self.study.enqueue_trial(first_parameters, skip_if_exists=True)
        while len(self.list_completed_trials()) < trial_count:
            trial = self.study.ask(space)
            try:
                error = compute_error(trial.params)
            except BaseException:
                self.study.tell(trial, state=TrialState.FAIL)
                raise
            self.study.tell(trial, error)
            yield trial.number, error

    def list_completed_trials(self) -> list[FrozenTrial]:
        return self.study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])

    def format_trials_csv(self) -> str:
        table = self.study.trials_dataframe(attrs=("number", "value", "params", "state"))
        return str(table.to_csv(index=False))
