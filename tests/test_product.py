"""The package as a whole: its imports, its installation, and what it needs to run."""

import re
import shutil
import subprocess
import sys

import pytest
from harness import EVO2, LLAMA, ROOT, as_flags, read_metrics, run_script

LAYERS = ["parallel", "precision", "model", "ckpt", "run", "tools"]  # each may import those before it


@pytest.mark.parametrize("package", [*LAYERS, "data"])
def test_imports_point_one_way(package):
    forbidden = LAYERS if package == "data" else LAYERS[LAYERS.index(package) + 1 :]
    for path in (ROOT / package).rglob("*.py"):
        imported = re.findall(r"^\s*(?:from|import) (\w+)", path.read_text(), re.MULTILINE)
        assert not set(imported) & set(forbidden), path


def test_installed_under_one_name_and_runs_beside_a_users_own_modules(tmp_path):
    source, site, home = tmp_path / "source", tmp_path / "site", tmp_path / "home"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "tests", "build", "runs", "*.egg-info"))
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", site, source], check=True, capture_output=True)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"plait", "bin"}
    for path in (*source.glob("configs/*"), *(x for name in (*LAYERS, "data") for x in (source / name).rglob("*.py"))):
        assert (site / "plait" / path.relative_to(source)).exists(), path

    (home / "data").mkdir(parents=True)
    for name in ("model.py", "train.py", "errors.py", "data/__init__.py"):
        (home / name).write_text("raise SystemExit('the user\\'s own module')")
    flags = as_flags(LLAMA | {"mock_data": True})
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    for name, launcher in {"alone": [site / "bin" / "plait"], "torchrun": [*torchrun, "-m", "plait"]}.items():
        result = run_script(
            *launcher, "train", *flags, "--experiment-dir", name, cwd=home, env={"PYTHONPATH": str(site)}
        )
        assert result.returncode == 0, result.stderr
    assert read_metrics(home / "torchrun")[1]["loss"] == pytest.approx(
        read_metrics(home / "alone")[1]["loss"], rel=1e-5
    )


CORE_ONLY = """
import sys
sys.modules.update(dict.fromkeys(["triton", "transformer_engine", "tokenizers", "tensorboard", "wandb", "matplotlib"]))
import train
train.command_line(sys.argv[1:])
assert "torch._inductor.compile_fx" not in sys.modules
"""


def test_a_cpu_trains_evo2_with_no_extra_and_no_compiler(tmp_path):
    result = run_script("-c", CORE_ONLY, *as_flags(EVO2 | {"experiment_dir": tmp_path}))
    assert (result.returncode, result.stderr) == (0, "") and len(read_metrics(tmp_path)) == 2


def test_the_readme_counts_the_source_rightly():
    files = [*ROOT.glob("*.py"), *(path for name in (*LAYERS, "data") for path in (ROOT / name).rglob("*.py"))]
    stated = re.search(r"The source has ([\d,]+) lines", (ROOT / "README.md").read_text())[1].replace(",", "")
    assert sum(len(path.read_text().splitlines()) for path in files) == pytest.approx(int(stated), rel=0.02)


def test_the_speed_table_is_the_benchmarks_own(tmp_path):
    result = run_script("benchmarks/chart.py", "benchmarks/h100.json", tmp_path / "speed.png")
    assert result.stdout.count("\n") > 10 and result.stdout in (ROOT / "docs" / "performance.md").read_text()
