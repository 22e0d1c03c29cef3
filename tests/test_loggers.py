"""The figures in each real logger."""

import csv
import io

import pytest
import torch
import wandb
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.logging import InteractiveLogger, TensorboardLogger, TextLogger
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from avalanche_robust import (
    PGD,
    CSVMetricsLogger,
    TABAPlugin,
    WandBMetricsLogger,
    adversarial_image_metrics,
    boundary_metrics,
    robust_accuracy_metrics,
)

import toy

ROBUST = "RobustAcc_PGD_Stream/eval_phase/test_stream/Task000"
CLEAN = "Top1_Acc_Stream/eval_phase/test_stream/Task000"
BOUNDARY = "BoundarySize_Epoch/train_phase/train_stream/Task000"
PICTURE = "AdversarialImages/train_phase/train_stream/Task000"
PICTURE_SIZE = (4 * 10 + 2, 3 * 10 + 2)  # 4 samples of 8 pixels and a border, in 3 lines


def logged_run(logger):
    metrics = [
        accuracy_metrics(stream=True),
        robust_accuracy_metrics(PGD(0.05), stream=True),
        boundary_metrics(),
        adversarial_image_metrics(),
    ]
    benchmark = toy.benchmark()
    options = {"metrics": metrics, "loggers": [logger], "stream": benchmark.train_stream[:2]}
    found = toy.trained(TABAPlugin(PGD(0.05), 16), **options).eval(benchmark.test_stream[:2])
    assert 0 < found[ROBUST] < 1 and found[BOUNDARY] > 0
    return found


@pytest.mark.parametrize("interactive", [True, False])
def test_text_loggers(interactive):
    logger = InteractiveLogger() if interactive else TextLogger()
    logger.file = io.StringIO()
    found, text = logged_run(logger), logger.file.getvalue()
    assert f"{ROBUST} = {found[ROBUST]:.4f}" in text and f"{BOUNDARY} = {found[BOUNDARY]}" in text
    assert PICTURE not in text


def test_tensorboard(tmp_path):
    logger = TensorboardLogger(tmp_path)
    found = logged_run(logger)
    logger.writer.close()
    events = EventAccumulator(str(tmp_path)).Reload()
    assert events.Scalars(ROBUST)[-1].value == pytest.approx(found[ROBUST])
    assert len(events.Scalars(BOUNDARY)) == 4
    picture = events.Images(PICTURE)[-1]
    assert (picture.width, picture.height) == PICTURE_SIZE


def test_weights_and_biases_offline(tmp_path, monkeypatch):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    try:
        found = logged_run(WandBMetricsLogger(dir=str(tmp_path), save_code=False))
        wandb.log({}, commit=True)
        assert wandb.run.summary[ROBUST] == found[ROBUST]
    finally:
        wandb.finish()
        wandb.teardown()
    assert PICTURE_SIZE in {Image.open(file).size for file in tmp_path.rglob("*.png")}


def test_the_picture_shows_clean_rows_above_their_attacked_selves():
    image = logged_run(TextLogger(io.StringIO()))[PICTURE].image[0].int()
    clean, attacked = image[2:10, 2:10], image[12:20, 2:10]
    assert (clean - attacked).abs().max() in (12, 13)
    assert ((toy.digits()[0][:, 0] * 255 - clean).abs().amax(dim=(1, 2)) < 1.5).any()


def test_csv_keeps_every_figure_and_earlier_runs(tmp_path):
    file = tmp_path / "logs" / "metrics.csv"
    CSVMetricsLogger(file).log_single_metric("=cmd()", torch.tensor([0.5]), 1)
    found = logged_run(CSVMetricsLogger(file))
    rows = {
        row["metric"]: float(row["value"]) for row in csv.DictReader(file.read_text().splitlines())
    }
    assert rows == {"'=cmd()": 0.5} | {key: value for key, value in found.items() if key != PICTURE}
    assert rows[CLEAN] > rows[ROBUST]


def test_csv_refuses_a_file_that_holds_something_else(tmp_path):
    (file := tmp_path / "mine.csv").write_text("name,age\n")
    with pytest.raises(ValueError, match="holds something else"):
        CSVMetricsLogger(file)
    assert file.read_text() == "name,age\n"
