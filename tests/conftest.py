import gc
import multiprocessing
import os
import random

import numpy as np
import pytest
import torch
from torch import nn

from avalanche_robust.experiments import MODELS
from avalanche_robust.experiments.training import comparison

# The models here are tiny, and the tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all of torch


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules report their objects as leaked


@pytest.fixture(autouse=True)
def workers_share_one_import(monkeypatch):
    """A spawned worker takes longer to import Avalanche than to train. A slow test still spawns."""
    if "forkserver" in multiprocessing.get_all_start_methods():
        server = multiprocessing.get_context("forkserver")
        server.set_forkserver_preload([comparison.__name__])
        monkeypatch.setattr(comparison, "get_context", lambda method: server)


@pytest.fixture(autouse=True)
def seeded_and_isolated(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture
def tiny_net(monkeypatch):
    """Stands in for the presets' net in this process, where a test is about the harness."""

    def net(shape):
        layers = nn.Conv2d(shape[0], 6, 3), nn.BatchNorm2d(6), nn.Tanh(), nn.Flatten()
        return nn.Sequential(*layers)

    monkeypatch.setitem(MODELS, "small-cnn", net)
