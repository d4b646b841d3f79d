"""Each row's outputs in PyTorch, and whether they are logits."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn

from fl_dpftrl.frameworks import scales
from fl_dpftrl.frameworks.pytorch.isolation.interceptor import Interceptor
from fl_dpftrl.frameworks.pytorch.isolation.tape import tensors
from fl_dpftrl.frameworks.pytorch.reading import each
from fl_dpftrl.frameworks.pytorch.refusals import fitting
from fl_dpftrl.frameworks.pytorch.running import Runner
from fl_dpftrl.silos.computing.forms import Dense, Forms
from fl_dpftrl.silos.computing.predicting import Model, Outputs, Scale
from fl_dpftrl.silos.computing.sources import WrongSetupError

_SCALES = get_args(Scale)


class RowPredictions:
    def __init__(self, runner: Runner, scale: Scale | None) -> None:
        self._runner, self._scale = runner, scale

    def model(self, batch_size: int) -> Model:
        """What this raises depends on no record."""
        runner, example = self._runner, None
        if made_up := runner.reader.made_up():
            with fitting():
                example = _outputs(self.alone(each(lambda x: x[:1], made_up)))
        run = partial(runner.run, self, batch_size)
        return Model(lambda call: _outputs(run(call)), batch_size, runner.overhead(), example)

    def together(self, batch: Any, interceptor: Interceptor) -> Forms:
        found = self._runner.mapped(self._of_row, batch, interceptor, _mark)
        return {name: Dense(x) for name, x in found.items()}

    def alone(self, batch: Any) -> Forms:
        with self._runner.watched({}, _mark) as watch, watch:
            return {name: Dense(x[None]) for name, x in self._of_row(batch).items()}

    def _of_row(self, row: Any) -> dict[str, Tensor]:
        """The scale is a result like the others, since it can differ between branches."""
        outputs = self._runner.outputs(row)
        if isinstance(outputs, Mapping):
            outputs = outputs.get("logits")
        outputs = getattr(outputs, "logits", outputs)
        if not isinstance(outputs, Tensor) or not isinstance(row[-1], Tensor):
            raise WrongSetupError(
                "The model must give one tensor or an output with `logits`, and a row's target "
                "must be a number. Wrap the model in one that returns what is to be scored."
            )
        scale = _SCALES.index(self._scale or _scale_of(outputs))
        # Each operation checks where its arguments come from, so the last result needs one more.
        return {"predicted": outputs.detach(), "observed": row[-1], "scale": torch.tensor(scale)}


@contextmanager
def inferring(model: nn.Module) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in model.modules()]
    try:
        model.eval()
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for layer, training in modes:  # Parents come first.
            if layer.training != training:
                layer.train(training)


def _outputs(forms: Forms) -> Outputs:
    predicted, observed, scale = (
        vars(form)["values"].detach().cpu().double().numpy() for form in forms.values()
    )
    return Outputs(predicted, observed, _SCALES[int(scale[0])])


def _mark(func: Any, args: Any, kwargs: Mapping[str, Any], result: Any) -> None:
    if made := list(tensors(result)):
        given = [_scale_of(x) for x in tensors([args, kwargs]) if x.is_floating_point()]
        scale = scales.after(getattr(func, "__name__", ""), given)
        for x in made:
            if scale != _scale_of(x):
                x.dpftrl_scale = scale


def _scale_of(x: Tensor) -> Scale:
    return getattr(x, "dpftrl_scale", "logits")
