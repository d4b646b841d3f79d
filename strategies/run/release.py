"""What follows the sum, in every strategy: add noise, divide by a constant, step."""

import math
from dataclasses import asdict

from fl_dpftrl.aggregation.filtering import Decoder
from fl_dpftrl.aggregation.noise import NoiseStream, UseTile
from fl_dpftrl.aggregation.randomness import new_key
from fl_dpftrl.mechanisms.contract import Doubles, Floats
from fl_dpftrl.parts.contract import Reading
from fl_dpftrl.parts.norms import Contributors
from fl_dpftrl.steering.watch import Watch
from fl_dpftrl.strategies.run.collector import Collection
from fl_dpftrl.strategies.run.settings import Settings
from fl_dpftrl.strategies.run.state import TrainingState
from fl_dpftrl.strategies.run.stepping import stepper_of
from fl_dpftrl.strategies.selection.contract import Cohort

# The two streams of noise, as state folders and seeds know them.
_UPDATE, _PARTS = "updates", "extras"


class Round:
    """An open round. Until `step`, it has changed nothing, and may be dropped and run again.

    The noise and the divisor ignore who answered.
    """

    def __init__(
        self,
        state: TrainingState,
        settings: Settings,
        cohort: Cohort,
        collection: Collection,
        adds_noise: bool,
    ) -> None:
        self.number, self.clipping_norm = state.round + 1, state.clipping_norm
        self.state, self.cohort, self.collection = state, cohort, collection
        self._settings, self._adds_noise = settings, adds_noise
        self._vector, self._stepper = state.vector, stepper_of(state, settings)
        self._unit = self.clipping_norm / math.sqrt(self._vector.update_share)
        self.only_measures = state.measures
        sizes = {_UPDATE: state.layout.size, _PARTS: self._vector.size}
        self._multiplier = state.plan._multiplier_for(sum(sizes.values()))
        self._streams = {name: self._stream(name, size) for name, size in sizes.items() if size}

    def step(self, updates: Floats | None) -> None:
        """Noise the updates, and hand them on a tile at a time. None is a void round."""
        self._add_noise(_UPDATE, updates, self._unit, self._stepper.take)

    def finish(self, parts: Doubles | None, excess: float) -> None:
        """Noise and read the parts, and make the state that of the next round."""
        state, vector, reading = self.state, self._vector, Reading(self.clipping_norm)
        if parts is None and vector.size:
            self._add_noise(_PARTS, None, 1.0, lambda *_: None)
        elif parts is not None and parts.size:
            scaled = parts * (scale := vector.scale)
            self._add_noise(_PARTS, scaled, 1.0, scaled.__setitem__)
            reading = vector.read(scaled / scale / state.cohort, self.clipping_norm)
        if "watch" in state.notes:
            count = None if parts is None else float(reading.measured[Contributors][0])
            watch = Watch(**state.notes["watch"])
            watch = watch.told(
                self.number, count, state.plan, state.cohort, state.variances, excess
            )
            state.notes = {**state.notes, "watch": asdict(watch)}
        self._stepper.finish(reading, excess)
        # A variance below one round's noise says nothing, and a layer that divides by it blows up.
        floor = state.plan.noise_multiplier * self._unit / state.cohort
        for slot in state.layout.slots if floor and not self.only_measures else ():
            if slot.nonnegative:
                state.weights[slot.span].clip(floor, out=state.weights[slot.span])
        state.model = state.layout.unflatten(state.weights, state.model)
        state.clipping_norm = reading.clipping_norm
        if reading.metrics:
            state.metrics[self.number] = reading.metrics
        state.history.record(self.number, self.cohort.counted)
        state.history.present = self.cohort.present or state.history.present
        state.round = self.number
        state.notes = {name: note for name, note in state.notes.items() if name != "request"}
        if state.round == state.plan.rounds:
            state.noise, state.cohort_key = {}, b""

    def _add_noise(self, name: str, total: Floats | None, norm: float, use: UseTile) -> None:
        """Noise a slice of the vector, whose units are such that the whole has norm `norm`."""
        stream = self._streams.pop(name)
        if isinstance(stream, Decoder):
            stream.decode_by_tile(total, norm, use)
        else:
            assert total is not None
            stream.add_by_tile(total, self._multiplier * norm, use)
        self.state.noise[name] = stream.state

    def _stream(self, name: str, size: int) -> NoiseStream | Decoder:
        state, seed = self.state, self._settings.seed
        if seed is not None:  # The streams need independent noise, also under a seed.
            seed = int.from_bytes(new_key(seed, name))
        mechanism, dtype = state.plan.factorization, state.layout.dtype
        if not self._adds_noise:
            return Decoder(mechanism, size, dtype.type, state.noise.get(name))
        return NoiseStream(mechanism, size, dtype, seed=seed, state=state.noise.get(name))
