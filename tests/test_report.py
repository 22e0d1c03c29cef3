import base64
import csv
import json
import math
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest

from avalanche_robust.experiments import report
from avalanche_robust.experiments.report import figures, write_report
from avalanche_robust.experiments.report.comparisons import compare
from avalanche_robust.experiments.report.runs import find_runs

CONFIG = {
    "data": "cifar10",
    "preset": "cpu",
    "model": "small-cnn",
    "setting": 1,
    "stages": 2,
    "epochs": 12,
    "mem_size": 2000,
    "eps": 8 / 255,
    "attack_steps": 7,
    "mixed_rows": 32,
    "holdout": 0.0,
}
CIFAR10 = {
    "fingerprint": "ab12",
    "train": 50000,
    "test": 10000,
    "classes": 10,
    "shape": [3, 32, 32],
}
PAPER = {"preset": "paper", "model": "resnet18", "stages": 5}
AWKWARD = "_a|b *c* <img src=x> $\\no^$ 5% & [d]\n#"


def save(
    folder,
    method="taba",
    seed=0,
    clean=0.6,
    *,
    schedule=(5, 10),
    attacks=("pgd", "margin"),
    autoattack=None,
    finished=True,
    dataset=None,
    **options,
):
    """Falls by 0.1 a stage to `clean`, of which PGD leaves half and the margin attack a quarter."""
    stages = []
    for index, seen in enumerate(schedule):
        level = clean + 0.1 * (len(schedule) - 1 - index)
        robust = {attack: level / {"pgd": 2, "margin": 4}[attack] for attack in attacks}
        offsets = 0.04 * (np.arange(index + 1) - index / 2)
        stage = {
            "classes_seen": seen,
            "clean": level,
            "robust": robust,
            "worst_case": min(robust.values(), default=level),
            "samples": dict.fromkeys(["clean", "worst_case", *attacks], 1000 * seen),
            "by_experience": {k: list(v + offsets) for k, v in {"clean": level, **robust}.items()},
        }
        stages.append(stage)
    if autoattack is not None:
        stage["robust"]["autoattack"] = stage["worst_case"] = autoattack
        stage["samples"] |= {"autoattack": 100, "worst_case": 100}
    results = {
        "format": 1,
        "finished": finished,
        "train_seconds": 90.0,
        "config": CONFIG | {"method": method, "seed": seed, "attacks": attacks} | options,
        "data": CIFAR10 | (dataset or {}),
        "environment": {"versions": {"torch": "2"}, "hardware": {"device": "cpu", "threads": 1}},
        "stages": stages,
    }
    path = folder / f"run-{len(list(folder.glob('run-*'))):02}" / "results.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(results))
    return path


@pytest.fixture
def tables(tmp_path, monkeypatch):
    """Writes the report without its slow pictures, and returns the text and the CSV's rows."""
    monkeypatch.setattr(report, "draw_figures", lambda comparison: [])

    def write():
        text = write_report(tmp_path)
        return text, list(csv.DictReader(read(tmp_path, "tables.csv").splitlines()))

    return write


def read(folder, name):
    return (folder / "report" / name).read_text(encoding="utf-8")


def cells(text, label):
    rows = (re.split(r"\s{2,}", line) for line in text.splitlines())
    return next(row[1:] for row in rows if row[0] == label)


def only_comparison(folder):
    (comparison,) = compare(find_runs(folder)[0])
    return comparison


def test_mean_and_deviation_in_every_format(tmp_path, tables):
    for seed, clean in enumerate((0.4, 0.6, 0.8)):
        save(tmp_path, "taba", seed, clean, data=f"/disk{seed}/cifar10", device=f"cuda:{seed}")
    save(tmp_path, "rcl", clean=0.2)
    text, (rcl, taba) = tables()
    expected = ["3", "60.00 ± 20.00", "30.00 ± 10.00", "15.00 ± 5.00", "15.00 ± 5.00", "1.5"]
    assert cells(text, "Method")[:5] == ["Seeds", "Clean", "PGD", "Margin", "Worst case"]
    assert cells(text, "taba") == expected
    assert cells(text, "rcl") == ["1", "20.00", "10.00", "5.00", "5.00", "1.5"]
    assert (taba["clean_mean"], taba["clean_std"], rcl["clean_std"]) == ("60", "20", "")
    markdown, latex = (re.sub(" +", " ", read(tmp_path, f"tables.{s}")) for s in ("md", "tex"))
    assert f"| taba | {' | '.join(expected)} |" in markdown
    bold = [expected[0], *(f"\\textbf{{{cell}}}" for cell in expected[1:-1]), expected[-1]]
    assert f"taba & {' & '.join(bold)} \\\\".replace("±", r"$\pm$") in latex
    assert "rcl & 1 & 20.00 & 10.00" in latex and r"\label{tab:main-1}" in latex


def test_a_sampled_attack_shows_its_size_interval_and_seeds(tmp_path, tables):
    save(tmp_path, seed=0, autoattack=0.1)
    save(tmp_path, seed=1)
    text, (row,) = tables()
    z, n, p = 1.959964, 100, 0.1
    centre, half = p + z**2 / (2 * n), z * math.sqrt(p * (1 - p) / n + z**2 / (4 * n**2))
    wilson = [100 * (centre + sign * half) / (1 + z**2 / n) for sign in (-1, 1)]
    assert [float(row["autoattack_low"]), float(row["autoattack_high"])] == pytest.approx(wilson)
    autoattack, worst_case = cells(text, "taba")[4:6]
    assert autoattack == worst_case == "10.00 (5.5 to 17.4, n=100, 1 of 2 seeds)"


def test_unfinished_repeated_and_damaged_runs_are_listed_apart(tmp_path, tables):
    save(tmp_path, clean=0.2, attacks=["pgd"])
    save(tmp_path, clean=0.6)
    save(tmp_path, seed=1, clean=0.9, schedule=[5], finished=False)
    save(tmp_path, seed=2).write_text('{"format": 1, "fini')
    save(tmp_path, seed=3).write_text('{"format": 1}')
    text, (row,) = tables()
    assert (row["seeds"], row["clean_mean"]) == ("1", "60")
    assert cells(text, "run-00/results.json") == ["Same options and seed as run-01/results.json."]
    assert cells(text, "run-02/results.json") == ["Unfinished, with 1 stage done."]
    for name in ("tables.md", "index.html"):
        assert read(tmp_path, name).count("Unreadable") == 2


def test_nothing_finished_yet(tmp_path, tables):
    with pytest.raises(FileNotFoundError, match=r"no results\.json"):
        tables()
    path = save(tmp_path, finished=False)
    text, rows = tables()
    assert text.startswith("Not counted")
    assert rows == []
    path.write_text('{"format": 99}')
    with pytest.raises(ValueError, match="format"):
        tables()


def test_rows_name_the_options_that_set_them_apart(tmp_path):
    for rows in (128, 32, 8):
        save(tmp_path, mixed_rows=rows)
    save(tmp_path, "joint")
    save(tmp_path, "agem")
    save(tmp_path, "rcl", epochs=4)
    assert [row.label for row in only_comparison(tmp_path).rows] == [
        "rcl (epochs=4)",
        "taba (mixed_rows=8)",
        "taba (mixed_rows=32)",
        "taba (mixed_rows=128)",
        "agem",
        "joint",
    ]


def test_other_data_or_settings_have_their_own_tables(tmp_path, tables):
    save(tmp_path)
    save(tmp_path, dataset={"fingerprint": "cd34"})
    save(tmp_path, setting=2)
    save(tmp_path, holdout=0.1)
    text, rows = tables()
    assert {row["table"]: row["measured_on"] for row in rows} == {
        "cifar10, Setting 1, 2 stages (data ab12)": "test images",
        "cifar10, Setting 1, 2 stages (data cd34)": "test images",
        "cifar10, Setting 2": "test images",
        "cifar10, Setting 1, 2 stages, on held-out training images (10%)": (
            "held-out training images"
        ),
    }
    assert text.count("10,000 test images") == 3


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "65.97 / 38.41 / 19.74"),
        ({"eps": 0.03137, "dataset": {"classes": 100}}, "45.16 / 18.71 / 11.21"),
        ({"setting": 2, "dataset": {"classes": 100}}, "42.79 / 18.72 / 11.43"),
        ({"setting": 2}, None),
        ({"preset": "cpu"}, None),
        ({"model": "small-cnn"}, None),
        ({"mem_size": 500}, None),
        ({"eps": 4 / 255}, None),
        ({"stages": 10}, None),
        ({"holdout": 0.1}, None),
        ({"dataset": {"train": 10000}}, None),
    ],
)
def test_published_figures_need_the_published_protocol(tmp_path, tables, changes, expected):
    save(tmp_path, **PAPER | changes)
    text, _ = tables()
    assert (cells(text, "taba")[-1] if "Paper" in text else None) == expected


def test_ablation_adds_one_change_a_row(tmp_path, tables):
    for method in ("taba", "mixup", "rcl"):
        save(tmp_path, method)
    tables()
    assert "Ablation" not in read(tmp_path, "tables.md")
    for method in ("mixup-task-aware", "mixup-boundary"):
        save(tmp_path, method)
    tables()
    ablation = read(tmp_path, "tables.md").split("## Ablation")[1]
    methods = re.findall(r"^\| ([a-z]\S*)", ablation, re.MULTILINE)
    assert methods == ["mixup", "mixup-boundary", "mixup-task-aware", "taba"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.texts, self.sources = [], []
        self.feed(html)

    def handle_data(self, data):
        self.texts.append(data)

    def handle_starttag(self, tag, attrs):
        self.sources += [value for name, value in attrs if name == "src"]


def test_whole_report_with_awkward_names(tmp_path):
    save(tmp_path, AWKWARD, data="=$\\no$")
    save(tmp_path, "=1+1\x1b[2J", data="=$\\no$")
    (tmp_path / "report").mkdir()
    for name in ("curves-2.png", "notes.txt"):
        (tmp_path / "report" / name).touch()
    assert "\x1b" not in write_report(tmp_path)

    markdown, latex = read(tmp_path, "tables.md"), read(tmp_path, "tables.tex")
    assert r"| \_a\|b \*c\* \<img src=x\> \$\\no^\$ 5% \& \[d\] \# |" in markdown
    assert (
        r"\_a\textbar{}b {*}c{*} \textless{}img src=x\textgreater{} "
        r"\$\textbackslash{}no\textasciicircum{}\$ 5\% \& {[}d{]} \# &"
    ) in latex
    row = next(csv.DictReader(read(tmp_path, "tables.csv").splitlines()))
    assert row["method"] == "'=1+1 [2J"
    page = Page(read(tmp_path, "index.html"))
    assert AWKWARD in page.texts
    embedded = [base64.b64decode(s.removeprefix("data:image/png;base64,")) for s in page.sources]
    assert sorted(embedded) == sorted(path.read_bytes() for path in tmp_path.glob("report/*.png"))
    assert len(embedded) == 4
    assert (tmp_path / "report/notes.txt").exists()


def test_curves_show_means_under_the_strongest_attack_of_every_stage(tmp_path):
    save(tmp_path, "_mine", 0, 0.4, autoattack=0.05)
    save(tmp_path, "_mine", 1, 0.6, autoattack=0.05)
    save(tmp_path, "joint", 0, 0.8, autoattack=0.1, schedule=[10])
    figure, _ = figures.curves(only_comparison(tmp_path))
    clean, robust = figure.axes
    assert robust.get_ylabel() == "Robust accuracy, Margin (%)"
    np.testing.assert_allclose(clean.lines[0].get_xydata(), [[5, 60], [10, 50]])
    np.testing.assert_allclose(robust.lines[0].get_xydata(), [[5, 15], [10, 12.5]])
    np.testing.assert_allclose(robust.lines[-1].get_ydata(), [20, 20])
    assert [text.get_text() for text in figure.legends[0].texts] == ["_mine", "joint (ceiling)"]


def test_tradeoff_uses_autoattack_only_if_every_run_has_it(tmp_path):
    save(tmp_path, autoattack=0.1)
    (axes,) = figures.tradeoff(only_comparison(tmp_path))[0].axes
    assert axes.get_ylabel() == "Robust accuracy, AutoAttack (%)"
    np.testing.assert_allclose(axes.lines[0].get_xydata().astype(float), [[60, 10]])
    save(tmp_path, seed=1)
    (axes,) = figures.tradeoff(only_comparison(tmp_path))[0].axes
    assert axes.get_ylabel() == "Robust accuracy, Margin (%)"
    np.testing.assert_allclose(axes.lines[0].get_xydata().astype(float), [[60, 15]])


def test_cost_shows_mean_robust_accuracy_against_mean_minutes(tmp_path):
    save(tmp_path, seed=0, clean=0.4)
    save(tmp_path, seed=1, clean=0.8)
    (axes,) = figures.cost(only_comparison(tmp_path))[0].axes
    np.testing.assert_allclose(axes.lines[0].get_xydata().astype(float), [[1.5, 15]])


def test_forgetting_map_is_stage_by_experience(tmp_path):
    save(tmp_path, seed=0, clean=0.4)
    save(tmp_path, seed=1, clean=0.6)
    save(tmp_path, "joint", schedule=[10])
    panel, colour_bar = figures.forgetting(only_comparison(tmp_path))[0].axes
    grid = panel.collections[0].get_array().filled(np.nan)
    np.testing.assert_allclose(grid, [[15, np.nan], [10.5, 14.5]])
    assert colour_bar.get_ylabel() == "Robust accuracy, Margin (%)"


def test_seeds_with_other_stages_share_a_row_but_no_curve_or_map(tmp_path):
    save(tmp_path, seed=0, setting=2, schedule=[3, 10])
    save(tmp_path, seed=1, setting=2, schedule=[2, 6, 10])
    comparison = only_comparison(tmp_path)
    assert len(comparison.rows) == 1
    lines = figures.curves(comparison)[0].axes[0].lines
    assert [list(line.get_xdata()) for line in lines] == [[3, 10], [2, 6, 10]]
    panels = figures.forgetting(comparison)[0].axes[:-1]
    assert [panel.get_title() for panel in panels] == ["taba, seed 0", "taba, seed 1"]


def test_runs_that_share_no_attack_get_no_robust_figure(tmp_path):
    save(tmp_path, "rcl", attacks=[])
    save(tmp_path, "taba")
    assert cells(write_report(tmp_path), "rcl") == ["1", "60.00", "-", "-", "-", "1.5"]
    assert [path.name for path in tmp_path.glob("report/*.png")] == ["curves-1.png"]
    assert "only clean accuracy is drawn" in read(tmp_path, "index.html")


def test_average_incremental_accuracy_and_forgetting(tmp_path, tables):
    """Stages of 80, 70 and 60%. The first experience falls from 80 to 56, the second 72 to 60."""
    save(tmp_path, schedule=(4, 7, 10))
    text, (row,) = tables()
    assert cells(text.partition("Over the stages")[2], "taba") == [
        "70.00",
        "17.50",
        "18.00",
        "6.75",
    ]
    assert (row["clean_average_mean"], row["margin_forgetting_mean"]) == ("70", "6.75")


def test_runs_under_different_threats_share_no_table_or_figure(tmp_path):
    for threat in ({}, {"eps": 4 / 255}, {"norm": "l2", "eps": 0.5}):
        save(tmp_path, **threat)
    titles = [c.title.rpartition(", ")[2] for c in compare(find_runs(tmp_path)[0])]
    assert sorted(titles) == ["L2 0.5", "Linf 4/255", "Linf 8/255"]


def test_methods_are_renamed_and_left_out(tmp_path):
    for method in ("best", "rcl", "joint"):
        save(tmp_path, method)
    text = write_report(tmp_path, rename={"best": "Ours", "joint": "Upper"}, leave_out=["rcl"])
    assert cells(text, "Ours") and "rcl" not in text + read(tmp_path, "tables.tex")
    assert "Upper & 1 & 60.00" in read(tmp_path, "tables.tex")  # a ceiling is never bold
    with pytest.raises(ValueError, match="No finished run has the method 'bset'"):
        write_report(tmp_path, leave_out=["bset"])


def test_figures_are_vector_pdfs_without_titles(tmp_path):
    save(tmp_path)
    write_report(tmp_path)
    for name in ("curves", "tradeoff", "cost", "forgetting"):
        pdf = (tmp_path / "report" / f"{name}-1.pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and b"/Subtype /Image" not in pdf and b"/Type3" not in pdf
        assert getattr(figures, name)(only_comparison(tmp_path))[0].get_suptitle() == ""


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="there is no LaTeX")
def test_the_latex_compiles(tmp_path, tables):
    for method in (AWKWARD, "mixup-boundary", "[taba]", "taba"):
        for seed in range(2):
            save(tmp_path, method, seed, 0.5 + seed / 10, autoattack=0.1, **PAPER)
    tables()
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    paper = preamble + r"\begin{document}\input{tables}\ref{tab:main-1}\end{document}"
    (tmp_path / "report" / "paper.tex").write_text(paper)
    for _ in range(2):
        command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
        done = subprocess.run(command, cwd=tmp_path / "report", capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
    assert "undefined" not in done.stdout and "Overfull" not in done.stdout
