"""Simulated annealing as an Optuna sampler, with the schedule of the search behind BlazeFace's NAS editions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from facetrain.search.spaces import SearchSpace, Tokens

INITIAL_TEMPERATURE, COOLING_FACTOR = 10.24, 0.85  # in AP points; per trained candidate
ATTEMPTS_PER_DISTANCE = 50  # before one more token is resampled


class AnnealingSampler(BaseSampler):
    """Resamples one token of the current network, or several once all its neighbors have been tried.

    It is stateless: the chain is replayed from the study's trials, so it resumes and is the same in every worker.
    """

    def __init__(self, space: SearchSpace, seed: int) -> None:
        self.space, self.seed = space, seed

    def find_current_tokens(self, trials: Sequence[FrozenTrial]) -> Tokens:
        """A better candidate is always accepted, and a worse one with probability exp(-AP loss / temperature)."""
        tokens: Tokens = self.space.start_tokens
        reward = -math.inf
        for step, trial in enumerate(trial for trial in trials if trial.state == TrialState.COMPLETE):
            uniform_sample = np.random.default_rng([self.seed, trial.number, 0]).random()
            if 100 * trial.values[0] - reward > INITIAL_TEMPERATURE * COOLING_FACTOR**step * math.log(uniform_sample):
                tokens, reward = trial.params, 100 * trial.values[0]
        return tokens

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self.space.distributions

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        trials, rng = study.get_trials(deepcopy=False), np.random.default_rng([self.seed, trial.number, 1])
        current_tokens, choices = dict(self.find_current_tokens(trials)), self.space.choices
        for attempt in range(ATTEMPTS_PER_DISTANCE * len(choices)):
            names = rng.permutation(list(choices))[: 1 + attempt // ATTEMPTS_PER_DISTANCE].tolist()
            tokens = current_tokens | {name: int(rng.integers(len(choices[name]))) for name in names}
            if all(tokens != previous.params for previous in trials):
                break
        return tokens

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise AssertionError("every token is in the relative space")
