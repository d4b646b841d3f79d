"""PyTorch's private names, which any release may change. `arrays` and `load` need none of them."""

import sys
from operator import attrgetter

import torch
from torch._C._functorch import _add_batch_dim as add_batch_dim
from torch._C._functorch import _remove_batch_dim as remove_batch_dim
from torch._C._functorch import current_level, get_unwrapped, is_batchedtensor, maybe_current_level
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack as outside_vmap
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.overrides import _get_current_function_mode_stack as function_modes
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _get_current_dispatch_mode as dispatch_mode

safe_softmax, weight_norm = torch._safe_softmax, torch._weight_norm
without_dispatch_mode = torch._C._DisableTorchDispatch
unsafe_view = torch.ops.aten._unsafe_view.default
version_of, schema_of = attrgetter("_version"), attrgetter("_schema")
hooks_of = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


class DispatchMode(TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or entering the mode would import the compiler, which takes seconds."""
        return False


def has_compiler() -> bool:
    return "torch._dynamo" in sys.modules
