"""The package's structure, dependencies and wheel."""

import ast
import functools
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import evoctl

ROOT = Path(__file__).parent.parent
EXAMPLE = ROOT / "firmware_out/example"


@functools.cache
def list_imports():
    """Return the dotted names of each module and of each thing that it imports, in functions and for typing too."""
    imports = []
    for path in (ROOT / "evoctl").rglob("*.py"):
        importer = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imports += [(importer, prefix + alias.name) for alias in node.names]
    return imports


def build_import_graph():
    """Return the evoctl modules that each module imports. The top-level package only exposes others, and is omitted."""
    graph = defaultdict(set)
    for importer, name in list_imports():
        path = ROOT / name.replace(".", "/")
        module = name if path.with_suffix(".py").is_file() or path.is_dir() else name.rpartition(".")[0]
        if module.startswith("evoctl.") and importer.startswith("evoctl.") and importer != "evoctl.__main__":
            graph[importer].add(module)
    return graph


def test_modules_have_no_import_cycle():
    assert "evoctl.rollouts.compiled" in TopologicalSorter(build_import_graph()).static_order()  # raises CycleError


def test_packages_import_only_lower_layers():
    """The layers are the rows of the table in docs/contributing.md, which must list every package."""
    layout = (ROOT / "docs/contributing.md").read_text(encoding="utf-8").partition("## Layout")[2].partition("\n## ")[0]
    rows = [re.findall(r"`(\w+)(?:/|\.py)`", row.split("|")[1]) for row in layout.splitlines() if row.startswith("| `")]
    layers = {package: index for index, row in enumerate(rows) for package in row}
    violations = []
    for importer, modules in build_import_graph().items():
        package = importer.split(".")[1]
        for module in modules:
            imported_package = module.split(".")[1]
            if imported_package != package and layers[imported_package] >= layers[package]:
                violations.append(f"{importer} imports {module}")
    assert not violations


def test_compiler_imports_only_graph():
    graph = build_import_graph()
    imported = {
        name.split(".")[1] for module in graph if module.startswith("evoctl.compiler") for name in graph[module]
    }
    assert imported <= {"compiler", "graph", "arrays", "errors"}


def test_declared_dependencies_match_imports():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [line for extra in ("board", "chips", "cuda", "ray") for line in project["optional-dependencies"][extra]]
    declared = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"] + extras}
    imported = {name.partition(".")[0] for _, name in list_imports()} - sys.stdlib_module_names - {"evoctl"}
    distributions = {"cuda": "cuda-bindings", "elftools": "pyelftools", "serial": "pyserial", "sklearn": "scikit-learn"}
    # zig is run, not imported
    assert {distributions.get(name, name.replace("_", "-")) for name in imported} == declared - {"ziglang"}


def test_committed_example_is_current(tmp_path):
    """If a template has changed, run `make example`."""
    for exported in evoctl.export(EXAMPLE, name="swing_up", dir=tmp_path).files:
        assert exported.read_text() == (EXAMPLE / exported.name).read_text()
    assert evoctl.verify(EXAMPLE, name="swing_up", dir=EXAMPLE).ok


def test_wheel_is_complete_and_runs_from_any_directory(tmp_path):
    source, site, working_directory = (tmp_path / name for name in ("source", "site", "working_directory"))
    for directory in ("evoctl", "templates"):
        shutil.copytree(ROOT / directory, source / directory, ignore=shutil.ignore_patterns("__pycache__"))
    source_files = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert source_files <= {name.replace("evoctl/templates/", "templates/") for name in wheel.namelist()}
        wheel.extractall(site)

    working_directory.mkdir()
    options = {"cwd": working_directory, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
    template_path = subprocess.check_output(
        [sys.executable, "-c", "import evoctl.templates as t; print(t.__file__)"], **options
    )
    assert template_path.startswith(str(site))
    assert subprocess.check_output([sys.executable, "-m", "evoctl", "train", "--export"], **options).count("ok ") == 2
