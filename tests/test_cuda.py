"""These run wherever there is a GPU."""

import copy
from functools import partial

import pytest
import torch
from avalanche.training import DER, Naive

from avalanche_robust import PGD, MarginAttack, TABAPlugin, robust_accuracy, robust_accuracy_metrics
from avalanche_robust.experiments import load_model, preset, run
from avalanche_robust.fast.frozen import FastPath, FrozenModel, Shortcuts
from avalanche_robust.fast.graphs import WARM_UP_CALLS, GraphCache
from avalanche_robust.method.boundary import OLD, BoundarySet
from avalanche_robust.method.rows import Rows

import toy
from audit import Audit, probed, taba

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def on_gpu():
    x, y = toy.digits()
    return toy.Net().cuda().eval(), x.cuda(), y.cuda()


def search(attack, model, shortcuts, calls, x, y):
    calls.append(len(x))
    return attack.search(FrozenModel(model, shortcuts), x, y)


def test_a_graph_follows_new_inputs_and_new_weights_without_python():
    model, x, y = on_gpu()
    shortcuts, calls, graphs = FastPath().shortcuts_for(model, x), [], GraphCache()
    attack = partial(search, PGD(0.1, random_start=False), model, shortcuts)
    for _ in range(WARM_UP_CALLS + 4):
        x = torch.rand_like(x)
        for parameter in model.parameters():
            parameter.data.add_(0.1 * torch.randn_like(parameter))
        replayed = graphs.run(partial(attack, calls), model, x, y)
        assert (replayed == attack([], x, y)).float().mean() > 0.98
    assert len(calls) == WARM_UP_CALLS + 2


def test_a_graph_draws_a_new_random_start_each_time():
    model, x, y = on_gpu()
    attack, graphs = partial(search, PGD(0.1, 1, 0.01), model, Shortcuts(), []), GraphCache()
    *_, first, second = (graphs.run(attack, model, x, y) for _ in range(WARM_UP_CALLS + 3))
    assert not torch.equal(first, second) and (second - x).abs().max() <= 0.1 + 1e-6


def test_a_model_that_branches_on_its_data_is_not_captured():
    class Branching(toy.Net):
        def forward(self, x):
            return super().forward(x if x.mean() > 0.3 else 1 - x)

    _, x, y = on_gpu()
    model, calls, graphs = Branching().cuda().eval(), [], GraphCache()
    for _ in range(10):
        graphs.run(partial(search, PGD(0.1), model, Shortcuts(), calls), model, x, y)
    assert len(calls) == 11


def test_tracking_and_drawing_never_wait_for_the_gpu():
    _, x, y = on_gpu()
    rows = Rows(x, y, 0 * y)
    boundary = BoundarySet(rows, 20)
    torch.cuda.set_sync_debug_mode("error")
    try:
        boundary.meet(rows, y < 2)
        boundary.judge(rows, y < 2, y > 0)
        old, anything = boundary.current.draw(8, OLD), boundary.current.draw(8)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (old.y < 2).all() and len(anything) == 8


@pytest.mark.parametrize("kind", [Naive, DER])
def test_every_row_is_attacked_once(kind):
    audit = Audit()
    strategy = toy.strategy(taba(), kind=kind, model=toy.Net(probed(audit)), device="cuda")
    assert audit.train(strategy, toy.benchmark().train_stream)["mixed"] > 0
    audit.assert_all_attacked_once()


def test_training_and_measuring_agree_with_the_cpu():
    benchmark, attack = toy.benchmark(60), MarginAttack(0.05)
    options = {"device": "cuda", "train_epochs": 5, "stream": benchmark.train_stream}
    metrics = [robust_accuracy_metrics(attack, stream=True)]
    strategy = toy.trained(TABAPlugin(PGD(0.05), 120), metrics=metrics, **options)
    (on_device,) = strategy.eval(benchmark.test_stream).values()
    state = torch.cuda.get_rng_state()
    x, y = toy.digits(10, skip=100)
    for model in (strategy.model, copy.deepcopy(strategy.model).cpu()):
        found = robust_accuracy(model, [(toy.NORMALIZE(x), y)], attack, normalization=toy.NORMALIZE)
        assert found == pytest.approx(on_device, abs=0.02)
    assert on_device > 0.4 and torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.parametrize("method", ["taba", "best", "icarl", "flair", "boundary-exemplar"])
def test_a_run(method, tmp_path):
    results = run(preset(epochs=3, device="cuda").config(method, 0), tmp_path, progress=False)
    assert results["environment"]["hardware"]["type"] == "cuda"
    assert results["stages"][-1]["clean"] > 0.4 and load_model(tmp_path).classes == list(range(10))
