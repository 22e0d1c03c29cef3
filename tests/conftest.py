import os
import random

import numpy as np
import pytest
import torch

# The models here are tiny, and the tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded_and_isolated(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
