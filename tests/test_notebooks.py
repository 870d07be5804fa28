"""The notebooks are executed at their reduced size, and their results checked in the kernel that made them."""

import importlib.machinery
import importlib.metadata
import importlib.util
import json
import subprocess
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
NAMES = sorted(path.stem for path in FOLDER.glob("*.ipynb"))
TOUR, FINE_TUNE, FIT, LONG_CONTEXT = NAMES
WITH_ANY_COMPILER = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("slow", "gpu", "tpu")]
"""The last two notebooks use the compiler that is installed, and each of these marks has an environment of its own."""


def code_cells(name):
    cells = json.loads((FOLDER / f"{name}.ipynb").read_text(encoding="utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


@pytest.fixture
def execute(monkeypatch, tmp_path):
    """Run a notebook and then ``checks``, in a new kernel. Gives the data that each code cell displayed."""
    monkeypatch.setenv("JAXLAYOUT_NOTEBOOK_SIZE", "small")
    monkeypatch.delenv("MPLBACKEND", raising=False)

    def run(name, checks="", edit=None):
        import nbclient
        import nbformat

        book = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
        cells = [cell for cell in book.cells if cell.cell_type == "code"]
        if edit:
            (cell,) = (cell for cell in cells if edit[0] in cell.source)
            cell.source = cell.source.replace(*edit)
        book.cells.append(nbformat.v4.new_code_cell(checks))
        nbclient.execute(book, cwd=str(tmp_path), timeout=600)
        outputs = [output for cell in cells for output in cell.outputs]
        assert not [output.text for output in outputs if "LayoutWarning" in output.get("text", "")]
        return [output.data for output in outputs if "data" in output]

    return run


def count(shown, kind):
    return sum(kind in data for data in shown)


@pytest.mark.parametrize("name", NAMES)
def test_no_outputs_are_committed(name):
    assert all(not cell["outputs"] and cell["execution_count"] is None for cell in code_cells(name))


@pytest.mark.parametrize("name", NAMES)
class TestInstalling:
    @pytest.fixture
    def install(self, name, monkeypatch):
        """Run the two setup cells, with a stand-in for pip. Gives the commands that they ran."""

        def run(source, found=None, error=""):
            commands = []

            def pip(command, **_):
                commands.append(command)
                return subprocess.CompletedProcess(command, bool(error), "", error)

            setting, installing = ("".join(cell["source"]) for cell in code_cells(name)[:2])
            with monkeypatch.context() as patch:
                patch.setattr(subprocess, "run", pip)
                patch.setattr(importlib.util, "find_spec", lambda _: found)
                exec(setting.replace('""', repr(source), 1) + "\n" + installing, {})
            return commands

        return run

    def test_nothing_is_installed_when_jaxlayout_imports(self, install):
        assert install("git+file:///a/repository", importlib.util.find_spec("jaxlayout")) == []

    def test_the_runtimes_jax_is_pinned(self, install, name):
        (command,) = install("git+file:///a/repository")
        extra = "[pretrained]" if name == FINE_TUNE else ""
        assert f"jaxlayout{extra} @ git+file:///a/repository" in command
        assert {f"{package}=={importlib.metadata.version(package)}" for package in ("jax", "jaxlib")} < set(command)

    def test_a_clone_in_the_working_folder_is_not_taken_for_the_package(self, install, tmp_path, monkeypatch):
        (tmp_path / "jaxlayout").mkdir()
        monkeypatch.chdir(tmp_path)
        (command,) = install("jaxlayout", importlib.machinery.PathFinder.find_spec("jaxlayout", [str(tmp_path)]))
        assert any(word.endswith(f"@ {(tmp_path / 'jaxlayout').resolve().as_uri()}") for word in command)

    def test_an_unset_source_says_what_to_set(self, install):
        with pytest.raises(RuntimeError, match="Set SOURCE"):
            install("")

    def test_a_failure_of_pip_stops_the_notebook(self, install):
        with pytest.raises(RuntimeError, match="ResolutionImpossible"):
            install("git+file:///a/repository", error="ResolutionImpossible")


@pytest.mark.slow
def test_the_tour(execute):
    checks = """
assert [a.kind for a in usual.advice] == ["loop-reduction"] and not deferred.advice
assert deferred.bytes_received < usual.bytes_received / 4
assert all(abs(x).max() < 1e-5 for x in jax.tree.leaves(difference))
assert route.bytes_received == route.lower_bound
"""
    assert count(execute(TOUR, checks), "text/html") == 10


@pytest.mark.slow
@pytest.mark.parametrize("devices", [8, 1])
def test_fine_tuning(execute, devices):
    checks = f"""
assert plan.mesh.size == {devices}
assert np.isfinite(losses).all() and held_out_losses[STEPS] < held_out_losses[0]
assert np.isclose(plan.evaluate(weights, test_batches[-1]), jax.jit(loss)(weights, test_batches[-1]), rtol=1e-4)
assert not all(batch["mask"].all() for batch in test_batches) and len(test_batches[-1]["mask"]) < ROWS
assert states["AdaFactor"] < states["AdamW"] / 100
"""
    assert count(execute(FINE_TUNE, checks, ("VIRTUAL_DEVICES = 4", f"VIRTUAL_DEVICES = {devices}")), "image/png") == 2


@pytest.mark.parametrize("mark", WITH_ANY_COMPILER)
def test_fitting_starts_with_the_plan(execute, mark):
    checks = f"""
assert len(reports) == 6 and all(r.fits and r.chip == CHIP for r in reports.values())
plain, zero, fsdp = ([a.bytes_per_device for a in reports[largest, layout].arguments] for layout in LAYOUTS)
assert fsdp[0] < zero[0] < plain[0] and zero[1] < plain[1]
assert plan.report.fits and plan.verified == {mark != "slow"}
assert not plan.verified or plan.seconds <= 1.05 * min(reports[smallest, layout].seconds for layout in LAYOUTS)
"""
    shown = execute(FIT, checks)
    assert count(shown, "image/png") == 1
    assert any("Training plan" in data.get("text/html", "") for data in shown)


@pytest.mark.parametrize("mark", WITH_ANY_COMPILER)
def test_the_longest_context_needs_tiles(execute, mark):
    checks = f"""
assert all(p.peak_bytes <= 60e6 and p.verified == {mark != "slow"} for p in plans.values())
assert longest == CONTEXTS[-1] and plans[longest].settings["tile"] and untiled[CONTEXTS[0]]
"""
    assert count(execute(LONG_CONTEXT, checks), "image/png") == 1
