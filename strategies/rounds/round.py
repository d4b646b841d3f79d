"""What follows the sum, in every strategy: add noise, divide by a constant, step."""

import math

import numpy as np

from fl_dpftrl.aggregation.noise import NoiseStream, UseTile
from fl_dpftrl.aggregation.randomness import new_key
from fl_dpftrl.mechanisms.contract import Doubles, Floats
from fl_dpftrl.strategies.config.settings import Settings
from fl_dpftrl.strategies.rounds.roster import Cohort
from fl_dpftrl.strategies.rounds.summation import Summation
from fl_dpftrl.strategies.rounds.training_state import TrainingState


class Round:
    """An open round. Until `release`, it has changed nothing, and may be dropped and run again."""

    def __init__(
        self, state: TrainingState, settings: Settings, cohort: Cohort, summation: Summation
    ) -> None:
        self.number, self.clipping_norm = state.round + 1, state.clipping_norm
        self.node_ids, self.counted = cohort.node_ids, cohort.counted
        self._present = cohort.present
        self.state, self.summation, self._settings = state, summation, settings
        sizes = {"updates": state.layout.size, "extras": len(settings.extras.shares)}
        self._multiplier = state.plan.multiplier_for(sum(sizes.values()))
        self._streams = {part: self._stream(part, size) for part, size in sizes.items() if size}

    def release(self) -> None:
        """Noise the sums and advance the state. The noise and the divisor ignore who answered."""
        state = self.state
        updates, extra_sums = self.summation.close()
        self._step(updates)
        del updates  # The new model can then have the sum's memory.
        state.model = state.layout.unflatten(state.weights, state.model)
        if extra_sums.size:
            self._release_extras(extra_sums)
        state.roster.record(self.number, self.counted)
        state.roster.present = self._present or state.roster.present
        state.round = self.number
        if state.round == state.plan.rounds:
            state.noise, state.cohort_key = {}, b""

    def _step(self, updates: Floats) -> None:
        """Noise, divide and step a tile at a time, while it is in the processor's cache."""
        state, settings = self.state, self._settings
        norm = self.clipping_norm / math.sqrt(settings.extras.update_share)

        statistics = state.layout.statistics

        def step_tile(span: slice, noisy: Doubles) -> None:
            noisy /= settings.cohort
            # Running statistics take the plain mean. Momentum would carry them past it.
            own = statistics[slice(*statistics.searchsorted([span.start, span.stop]))]
            averaged = state.weights[own] + noisy[own - span.start]
            settings.optimizer.step(self.number, state.weights[span], state.moments[:, span], noisy)
            state.weights[own] = averaged

        self._add_noise("updates", updates, norm, step_tile)
        # A variance below one round's noise says nothing, and a layer that divides by it blows up.
        floor = state.plan.noise_multiplier * norm / settings.cohort
        for slot in state.layout.slots:
            if slot.nonnegative and floor:
                state.weights[slot.span].clip(floor, out=state.weights[slot.span])

    def _release_extras(self, sums: Floats) -> None:
        state, extras = self.state, self._settings.extras
        scale = np.sqrt(extras.shares)
        scaled = sums * scale
        self._add_noise("extras", scaled, 1.0, scaled.__setitem__)
        means = scaled / scale / self._settings.cohort
        rate = self._settings.adaptive_rate(state.plan, state.arguments)
        state.metrics[self.number], state.clipping_norm = extras.decode(
            means, self.clipping_norm, rate
        )

    def _add_noise(self, part: str, total: Floats, norm: float, use: UseTile) -> None:
        """Noise one part of the vector, whose units are such that the whole has norm `norm`."""
        stream = self._streams.pop(part)
        stream.add_by_tile(total, self._multiplier * norm, use)
        self.state.noise[part] = stream.state

    def _stream(self, part: str, size: int) -> NoiseStream:
        state, seed = self.state, self._settings.seed
        if seed is not None:  # The parts need independent noise, also under a seed.
            seed = int.from_bytes(new_key(seed, part))
        mechanism, dtype = state.plan.factorization, state.layout.dtype
        return NoiseStream(mechanism, size, dtype, seed=seed, state=state.noise.get(part))
