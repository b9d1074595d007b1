import json
import math
import sys
from xml.etree import ElementTree

import pytest
from harness import LLAMA, read_metrics

import tools.__main__
import train
from errors import UserError
from tools import plot

pytest.importorskip("matplotlib")


@pytest.fixture
def figures(monkeypatch):
    drawn = []
    monkeypatch.setattr(plot, "draw", lambda runs, real=plot.draw: drawn.append(real(runs)) or drawn[-1])
    return drawn


def test_each_panel_holds_each_runs_numbers(tmp_path, monkeypatch, figures):
    for name, lr in (("a", 0.01), ("b", 0.03)):
        train.main(LLAMA | {"mock_data": True, "lr": lr, "max_steps": 3, "experiment_dir": tmp_path / name})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["plait", "plot", "a", "b/metrics.jsonl"])
    tools.__main__.main()
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert [text.get_text() for text in figures[0].legends[0].get_texts()] == ["a", "b"]
    for axes, key in zip(figures[0].axes, ["loss", "val_loss", "grad_norm", "tokens_per_s"], strict=True):
        for line, name in zip(axes.lines, "ab", strict=True):
            assert line.get_xydata().tolist() == [[r["step"], r[key]] for r in read_metrics(name) if key in r]


def test_a_battered_file_plots_and_names_stay_text(tmp_path, figures):
    lines = ['{"step": 1, "loss": 3}', "", '{"step": 2, "loss": null}', "[]", '{"step": 3, "loss": 9.0}']
    lines += ['{"step": 3, "loss": 2.5, "grad_norm": NaN}', '{"step": 4, "lo']
    names = ["_first", r"$\frac$ & <b>"]
    for name in names:
        (tmp_path / name).mkdir()
        (tmp_path / name / "metrics.jsonl").write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    plot.main([*(str(tmp_path / name) for name in names), "--output", str(tmp_path / "new" / "c.svg")])
    assert ElementTree.parse(tmp_path / "new" / "c.svg").getroot().tag.endswith("svg")
    assert [text.get_text() for text in figures[0].legends[0].get_texts()] == names
    steps, losses = figures[0].axes[0].lines[0].get_data()
    assert list(steps) == [1, 2, 3] and list(losses) == pytest.approx([3, math.nan, 2.5], nan_ok=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "cannot read missing"),
        (["."], "cannot read metrics.jsonl"),
        (["empty"], "empty holds no steps"),
        (["one", "--output", "c.doc"], "c.doc must end in .png"),
        (["one", "--output", "one/c.png"], "cannot write --output one/c.png"),
    ],
)
def test_refusal(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").write_text("")
    (tmp_path / "one").write_text(json.dumps({"step": 1, "loss": 1}))
    with pytest.raises(UserError, match=message):
        plot.main(arguments)
