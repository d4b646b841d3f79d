import pytest
import torch

from fl_dpftrl.frameworks import pytorch
from tests.examples.recipes import load_by_the_table


@pytest.mark.parametrize("sent", ["pytorch.arrays(model)", "ArrayRecord(model.state_dict())"])
def test_an_export_loads_into_pytorch_as_the_recipe_says(sent, tmp_path):
    saved, fresh = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    load_by_the_table(sent, saved, fresh, tmp_path, pytorch=pytorch)
    assert all(map(torch.equal, saved.parameters(), fresh.parameters()))
