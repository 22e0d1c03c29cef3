"""These run on a GPU if there is one, and else on a pretend one."""

import copy
import logging
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.models.batch_renorm import BatchRenorm2D
from avalanche.training import EWC, JointTraining
from pretend_gpu import pretend_gpu
from torch import nn

from avalanche_robust import (
    PGD,
    BestPlugin,
    MarginAttack,
    OrthogonalStepsPlugin,
    TABAPlugin,
    in_use,
    load_checkpoint,
    robust_accuracy,
    robust_accuracy_metrics,
    save_checkpoint,
)
from avalanche_robust.attacks.batching import rows_at_once
from avalanche_robust.bridge.resident import resident
from avalanche_robust.experiments import check, load_model, run
from avalanche_robust.experiments.cli import main
from avalanche_robust.experiments.protocol.devices import pick_device
from avalanche_robust.experiments.training.stage import train_stage
from avalanche_robust.fast.frozen import FastPath, FrozenModel
from avalanche_robust.fast.graphs import WARM_UP_CALLS, GraphCache

import toy
from audit import Audit, adversarial, best, taba
from matrix import EACH_FORM, Case

HAS_GPU = torch.cuda.is_available()


@pytest.fixture
def gpu():
    with nullcontext() if HAS_GPU else pretend_gpu() as machine:
        yield machine


@pytest.fixture
def pretend():
    if HAS_GPU:
        pytest.skip("it sets up or reads the pretend GPU")
    with pretend_gpu() as machine:
        yield machine


class Attacks:
    """Attacks a model through a graph cache, and eagerly beside that."""

    def __init__(self, model, device="cuda"):
        self.model, self.graphs, self.calls = model.to(device).eval(), GraphCache(), 0
        self.x, self.y = (tensor[::8].to(device) for tensor in toy.digits())
        self.shortcuts = FastPath().shortcuts_for(self.model, self.x)

    def search(self, x, y, start):
        self.calls += 1
        return PGD(0.1, 2).search(FrozenModel(self.model, self.shortcuts), x, y, start)

    def agreement(self, rows=12):
        x, y = torch.rand_like(self.x[:rows]), self.y[:rows]
        inputs = x, y, PGD(0.1).start(x)
        found = self.graphs.run(self.search, self.model, *inputs)
        self.calls -= 1
        return float((found == self.search(*inputs)).float().mean())


def test_a_graph_follows_new_inputs_and_new_weights_without_python(gpu):
    attacks = Attacks(toy.Net())
    for _ in range(WARM_UP_CALLS + 15):
        for parameter in attacks.model.parameters():
            parameter.data.add_(0.1 * torch.randn_like(parameter))
        assert attacks.agreement() > 0.98
    assert attacks.graphs.has_replayed and attacks.calls <= WARM_UP_CALLS + 2 + 2 * 4


class Annealed(toy.Net):
    def __init__(self):
        super().__init__()
        self.gain, self.shifts = 1.0, [torch.zeros(())]

    def forward(self, x):
        return super().forward(self.gain * x + self.shifts[0])


@pytest.mark.parametrize("every", [1, 5, 25])
@pytest.mark.parametrize("changed", ["number", "tensor"])
def test_a_graph_is_never_replayed_on_attributes_that_have_changed(changed, every, gpu):
    attacks = Attacks(model := Annealed())
    for step in range(1, 31):
        if step % every == 0 and changed == "number":
            model.gain *= -1.1
        elif step % every == 0:
            model.shifts = [torch.randn(1, device="cuda")]
        assert attacks.agreement() > 0.98
    assert attacks.graphs.has_replayed == (every == 25)


def test_a_graph_that_drifts_from_the_eager_attack_is_given_up(gpu):
    outside = [1.0]

    class Secretive(toy.Net):
        def forward(self, x):
            return super().forward(outside[0] * x)

    attacks = Attacks(Secretive())
    assert min(attacks.agreement() for _ in range(WARM_UP_CALLS + 1)) > 0.98
    assert attacks.graphs.has_replayed
    outside[0] = -3.0
    assert min(attacks.agreement() for _ in range(3)) > 0.98 and attacks.graphs.given_up


def test_a_model_that_branches_on_its_data_is_not_captured(gpu):
    class Branching(toy.Net):
        def forward(self, x):
            return super().forward(x if x.mean() > 0.5 else 1 - x)

    attacks = Attacks(Branching())
    assert min(attacks.agreement() for _ in range(8)) > 0.98 and attacks.graphs.given_up
    assert torch.cuda.get_sync_debug_mode() == 0


def test_each_gpu_captures_on_its_own_stream_into_one_pool(pretend):
    for device in ("cuda:0", "cuda:1"):
        attacks, pretend.pools = Attacks(toy.Net(), device), []
        assert all(attacks.agreement(rows) == 1 for rows in (12, 8) * (WARM_UP_CALLS + 2))
        assert (
            attacks.graphs.has_replayed and len(pretend.pools) == 2 * len(set(pretend.pools)) == 2
        )


def short(*plugins, **options):
    stream = toy.benchmark().train_stream[:2]
    return toy.trained(*plugins, **{"stream": stream, "device": "cuda"} | options)


def test_a_capture_that_fails_costs_only_the_graph(pretend):
    def weights():
        torch.manual_seed(0)
        strategy = short(taba())
        return toy.weights(strategy.model).tolist(), "CUDA graphs" in in_use(strategy).shortcuts

    expected, has_graphs = weights()
    pretend.capture_error = torch.OutOfMemoryError("CUDA out of memory")
    assert has_graphs and weights() == (expected, False)


def test_batch_renormalisation_reads_no_freed_memory(gpu):
    body = toy.conv_features()
    body[1] = BatchRenorm2D(8, running_mean=torch.zeros(8), running_var=torch.ones(8))
    assert toy.weights(short(adversarial(), model=toy.Net(body)).model).isfinite().all()


@pytest.mark.parametrize("method", [taba, best])
def test_most_steps_never_wait_for_the_gpu(method, pretend):
    waits = []

    class Count(SupervisedPlugin):
        def after_training_iteration(self, strategy, **kwargs):
            waits.append(pretend.waits)

    short(method(), Count(), stream=toy.benchmark(48).train_stream[:2])
    last_epoch = torch.tensor(waits[-14:]).diff()
    assert (last_epoch > 0).sum() <= 2  # a graph is compared, or the watchdog looks


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = (
            kind(8, 12, 2, batch_first=True, dropout=0.3),
            nn.Linear(12, toy.CLASSES),
        )

    def forward(self, x):
        return self.head(self.rnn(x[:, 0])[0][:, -1])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_models_are_attacked_as_they_predict(kind, gpu):
    model = short(adversarial(), model=Recurrent(kind), train_epochs=1).model.eval()
    x, y = (tensor[::8] for tensor in toy.digits())
    attack = PGD(0.1, 2, random_start=False)
    found = attack(lambda z: model(z), x.cuda(), y.cuda()).cpu()
    assert (found == attack(copy.deepcopy(model).cpu(), x, y)).float().mean() > 0.98


@pytest.mark.parametrize("users_choice", ["default", "older switch", "newer switch"])
def test_verdicts_and_the_plain_path_are_true_fp32(users_choice, gpu, request):
    cudnn, matmul, seen = torch.backends.cudnn, torch.backends.cuda.matmul, set()
    request.addfinalizer(partial(setattr, matmul, "allow_tf32", False))
    if users_choice == "older switch":
        matmul.allow_tf32 = True
    if users_choice == "newer switch":
        matmul.fp32_precision = "tf32"

    def settings():
        return cudnn.conv.fp32_precision, matmul.fp32_precision, cudnn.deterministic

    before, model = settings(), toy.Net()
    model.classifier.register_forward_hook(
        lambda m, x, y: seen.add(settings()) if len(y) > 2 else None
    )
    short(adversarial(fast=False), model=model, train_epochs=1)
    robust_accuracy(model, [toy.digits(2)], PGD())
    assert seen == {("ieee", "ieee", True)} and settings() == before and cudnn.allow_tf32


@pytest.mark.parametrize("row", EACH_FORM)
def test_every_strategy_trains_and_is_measured(row, gpu, monkeypatch):
    monkeypatch.setattr(toy, "options", partial(toy.options, device="cuda"))
    audit, benchmark = Audit(), toy.benchmark(12, **row.benchmark)
    strategy = row.build(Case(taba(), audit, monkeypatch))
    if isinstance(strategy, JointTraining):
        strategy.train(benchmark.train_stream[:1])
    else:
        audit.train(strategy, benchmark.train_stream[:2])
    audit.assert_all_attacked_once()
    strategy.evaluator.metrics += robust_accuracy_metrics(PGD(0.01, 1), stream=True)
    assert strategy.device.type == "cuda" and strategy.eval(benchmark.test_stream[:1])


@pytest.mark.parametrize("capability", [(7, 0), (8, 0)])
def test_training_and_measuring_agree_with_the_cpu(capability, gpu):
    if gpu:
        gpu.capability = capability
    benchmark, attack = toy.benchmark(40, stages=1), MarginAttack(0.05)
    options = {"stream": benchmark.train_stream, "train_epochs": 3, "lr": 0.3}
    metrics = robust_accuracy_metrics(attack, stream=True)
    strategy = short(BestPlugin(PGD(0.05, 2)), metrics=metrics, **options)
    (on_device,) = strategy.eval(benchmark.test_stream).values()
    state, (x, y) = torch.cuda.get_rng_state(), toy.digits(10, skip=100)
    for model in (strategy.model, copy.deepcopy(strategy.model).cpu()):
        found = robust_accuracy(model, [(toy.NORMALIZE(x), y)], attack, normalization=toy.NORMALIZE)
        assert found == pytest.approx(on_device, abs=0.02)
    assert on_device > 0.3 and torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.parametrize(
    "method", ["taba", "best", "flair", "boundary-exemplar", "raer", "daml", "simplecil"]
)
def test_a_run(method, gpu, tiny_net, tmp_path):
    config = toy.protocol(tmp_path, stages=2, device="0", augment="none").config(method)
    results = run(config, tmp_path / "run", progress=False)
    assert results["environment"]["hardware"]["type"] == "cuda"
    assert results["stages"][-1]["clean"] > 0.2 and load_model(tmp_path / "run").classes == list(
        range(6)
    )


@pytest.mark.parametrize("devices", [("cpu", "cuda:0"), ("cuda:0", "cpu"), ("cuda:0", "cuda:1")])
def test_a_checkpoint_goes_on_where_it_is_told_to(devices, pretend, tiny_net, tmp_path):
    first, second = devices
    strategy = short(
        TABAPlugin(PGD(steps=1), 12), kind=EWC, ewc_lambda=1, device=first, train_epochs=1
    )
    save_checkpoint(strategy, tmp_path / "checkpoint")
    resumed = load_checkpoint(tmp_path / "checkpoint", second)
    resumed.train(toy.benchmark().train_stream[2])
    assert toy.weights(resumed.model).device == resumed.device == torch.device(second)

    homes = []

    def train(job, data):
        outcome = train_stage(job.placed(devices[job.index], 1), data)
        homes.append((outcome.environment["hardware"]["type"], pretend.waits > 0))
        pretend.waits = 0
        return outcome

    pretend.waits = 0
    run(toy.protocol(tmp_path, stages=2, epochs=1).config("best"), tmp_path / "run", train=train)
    assert homes == [(device[:4], device != "cpu") for device in devices]


def test_resident_data_are_sized_by_free_memory(pretend):
    strategy = toy.strategy()
    strategy.experience = toy.benchmark().train_stream[0]
    strategy.train_dataset_adaptation()
    strategy.make_train_dataloader()
    for free, fits in [(40_000, True), (20_000, False)]:  # the stage has 8,192 bytes
        pretend.free_bytes = free
        assert (
            resident(strategy.dataloader, torch.device("cuda")) is not strategy.dataloader
        ) == fits


def test_a_driver_that_torch_cannot_use_is_named(monkeypatch, caplog):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with caplog.at_level(logging.WARNING):
        assert pick_device("auto").type == "cpu" and "Update the driver" in caplog.text
    with pytest.raises(ValueError, match="Update the driver"):
        pick_device("0")


def test_apples_gpu_is_accepted_and_its_generator_is_seeded_and_restored(monkeypatch):
    from avalanche_robust.checks.modes import seeded

    state = ["the user's"]
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda device: state[0])
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda new, device: state.insert(0, new))
    monkeypatch.setattr(torch.mps, "manual_seed", lambda seed: state.insert(0, seed))
    with seeded(7, pick_device("mps")):
        assert state[0] == 7
    assert state[0] == "the user's"


TINY = """from torch import nn
net = lambda _: nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.Flatten())"""


def test_the_self_check_says_what_is_in_use(gpu, tmp_path, capsys):
    (tmp_path / "tiny.py").write_text(TINY)
    main(f"check --model {tmp_path}/tiny.py:net --steps 2 --batch-size 16".split())
    output = capsys.readouterr().out
    assert all(text in output for text in ("CUDA graphs", "Speed-up", "agrees with fp32"))


def test_the_self_check_fails_on_a_weak_fast_path(monkeypatch, tmp_path):
    (tmp_path / "tiny.py").write_text(TINY)
    monkeypatch.setattr(
        "avalanche_robust.bridge.attacker._search", lambda attack, s, c, x, y: attack.start(x)
    )
    assert not check(f"{tmp_path}/tiny.py:net", "cpu", 16, 2).passed


def test_orthogonal_steps_through_a_graph_are_those_of_the_cpu(gpu):
    found, start = [], toy.Net()
    moves = [[0.01 * torch.randn_like(p) for p in start.parameters()] for _ in range(8)]
    for device in ("cpu", "cuda"):
        strategy = SimpleNamespace(model=copy.deepcopy(start).to(device))
        plugin = OrthogonalStepsPlugin()
        for step in moves:
            for weight, move in zip(strategy.model.parameters(), step, strict=True):
                weight.grad = move.to(device)
            plugin.before_update(strategy)
            torch.optim.SGD(strategy.model.parameters(), 1).step()
            plugin.after_update(strategy)
        found.append(toy.weights(strategy.model).cpu())
    assert plugin._graphs.has_replayed and torch.allclose(*found, atol=1e-4)


@pytest.mark.parametrize(("gigabytes", "rows"), [(0.01, 8), (8, 256), (24, 1024), (140, 2048)])
def test_measuring_fills_a_sixteenth_of_the_gpu(gigabytes, rows, pretend, monkeypatch):
    allocated, pretend.free_bytes = [0], gigabytes * 2**30
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: allocated[0])

    def megabyte_a_row(x):
        allocated[0] += len(x) * 2**20
        return x * 2

    x = torch.rand(20, 4)
    assert rows_at_once(megabyte_a_row, x.cuda(), 128) == rows
    assert rows_at_once(megabyte_a_row, x, 128) == 128
    assert rows_at_once(lambda x: x.cpu().numpy(), x.cuda(), 128) == 128
