"""`plait plan`. Its traffic is tested in test_traffic.py."""

import re

import pytest
from harness import LLAMA, ROOT, observe, spelled_out, start

from errors import UserError
from run.flags import read_flags
from run.parse import load
from tools.plan import GIB, HEADROOM, alternatives, costs_of, main, peak

MEASURED = re.findall(r"\| `(--model-size.*)` \| ([\d.]+) \| ([\d.]+) \|", (ROOT / "docs" / "planning.md").read_text())


def settings(flags):
    return load(read_flags(flags.split()))


@pytest.mark.parametrize("row", range(15))
def test_peak_memory_is_as_documented_and_within_a_tenth_of_the_measurement(row):
    flags, planned, measured = MEASURED[row]
    gib = peak(costs_of(settings(flags))) / GIB
    assert f"{gib:.1f}" == planned and gib == pytest.approx(float(measured), rel=0.1)


@pytest.mark.parametrize("changes", [{}, {"lora_dim": 8}, {"freeze": "layers.[01].*"}])
def test_the_state_is_that_of_a_real_run(changes):
    given = LLAMA | {"hidden_size": 128, "mock_data": True, "precision": "bf16", "max_steps": 1} | changes
    buckets, memory = observe(given)["store"].buckets, costs_of(load(spelled_out(given))).memory(0)
    assert memory["weights"] == pytest.approx(sum(b.weights.nbytes for b in buckets), rel=0.02)
    assert memory["optimizer"] == pytest.approx(sum(3 * b.master.nbytes for b in buckets if b.trainable), rel=0.02)


def test_the_timeline_shows_the_bubble(capsys):
    flags = "--devices 2 --pipeline-model-parallel-size 2 --global-batch-size 3 --micro-batch-size 1"
    main(flags.split())
    printed = capsys.readouterr().out
    assert "idle 25.0%" in printed and "stage 0  FF..BBFBB.BB\nstage 1  .FBBFBBFBB..\n" in printed
    assert re.search(r"639,840 trained parameters", printed) and "This layout fits" in printed


def test_it_finds_layouts_that_fit_a_smaller_card():
    given, card = settings("--model-size 7b --devices 4"), 40 * GIB
    assert peak(costs_of(given)) > card
    found = alternatives(given, card)
    assert len(found) > 2 and all(peak(costs) <= HEADROOM * card for costs in found)
    assert not alternatives(given, 20 * GIB), "the state alone is 27 GiB per card"


def test_an_impossible_layout_is_refused_as_in_training():
    with pytest.raises(UserError, match="--tensor-parallel-size 2 does not divide"):
        main(["--model-size", "1b", "--devices", "2", "--tensor-parallel-size", "2"])


def test_a_reader_that_leaves_early_gets_no_traceback():
    process = start("-m", "tools", "plan")
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 141)


def test_the_flags_that_it_prints_give_its_first_layout(capsys):
    given = ["--model-size", "7b", "--devices", "4", "--gpu-memory", "40"]
    main(given)
    printed = capsys.readouterr().out
    first, flags = re.search(r"first:\n  (.*?)  +\d.*For the first: (.*)", printed, re.DOTALL).groups()
    main(given + flags.split())
    again = capsys.readouterr().out
    assert "does not fit" in printed and "This layout fits" in again and f"bf16, {first}\n" in again
