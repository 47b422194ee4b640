"""The import rules that keep the layers apart."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

from shardline.models.families.registry import MODULES

ROOT = Path(__file__).parents[1]
EVERYWHERE = ("cluster/", "models/", "topologies/", "workers/")
TENSORRT = ("tensorrt", "tensorrt_rtx")
CUDA = ("cuda", "nccl", "shardline.workers.backends.cuda")
FAMILIES = {f"shardline.models.families.{name}" for name in MODULES.values()}
SCHEDULING = ("workers/scheduler/", "workers/kv_cache/")
RAY_INTERNALS = ("ray.experimental", "ray.serve.context", "ray.serve.generated")
"""Private to Ray, though no underscore says so."""
MAY_USE_PRIVATE_RAY = {"cluster/ray_compat.py", "workers/actor/shard_actor.py"}
"""The shard actor sits below cluster, so it cannot import ray_compat."""

# These files, except this one, may not import these packages.
RULES = {
    "models sit below workers and cluster": (("models/",), None, ("shardline.workers", "shardline.cluster")),
    "workers sit below cluster": (("workers/",), None, ("shardline.cluster",)),
    "scheduling knows no device": (SCHEDULING, None, ("ray", *CUDA, *TENSORRT)),
    "below cluster, only the shard actor knows Ray": (
        ("models/", "workers/"),
        "workers/actor/shard_actor.py",
        ("ray",),
    ),
    "one module imports TensorRT": (EVERYWHERE, "workers/backends/cuda/tensorrt/library.py", TENSORRT),
    "serving needs no PyTorch": (EVERYWHERE, None, ("torch", "transformers")),
}


def imports(source):
    """Every module that is named in an import statement, at any depth, or in a call that imports."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, names=names):
                yield from (f"{module}.{alias.name}" for alias in names)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in ("import_module", "__import__"):
                yield from _candidates(node.args[0], source)


def _candidates(argument, source):
    """A name that is computed could be any string of the file."""
    nodes = [argument] if isinstance(argument, ast.Constant) else ast.walk(ast.parse(source))
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def within(modules, packages):
    return sorted({module for module in modules for package in packages if f"{module}.".startswith(f"{package}.")})


def private_ray_names(source):
    """Ray's private modules and attributes, and the private arguments of any call, which only Ray's functions have."""
    nodes = list(ast.walk(ast.parse(source)))
    dotted = [*imports(source), *(ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute))]
    underscored = [name for name in dotted if re.match(r"(ray|serve)(\.\w+)*\._(?!_)", name)]
    arguments = [node.arg for node in nodes if isinstance(node, ast.keyword) and (node.arg or "").startswith("_")]
    return [*within(dotted, RAY_INTERNALS), *underscored, *arguments]


def modules_loaded_by(code):
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); {code}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return result.stdout, result.stderr.split()


@pytest.mark.parametrize(("places", "exception", "banned"), RULES.values(), ids=RULES)
def test_imports_follow_the_rule(places, exception, banned):
    assert all((ROOT / place).exists() for place in places)
    files = [
        path for place in places for path in (ROOT.glob(f"{place}**/*.py") if place[-1] == "/" else [ROOT / place])
    ]
    found = {str(path.relative_to(ROOT)): within(imports(path.read_text()), banned) for path in files}
    assert {name: modules for name, modules in found.items() if modules and name != exception} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import tensorrt as trt",
        "def f():\n    from tensorrt import Builder",
        "importlib.import_module('tensorrt_rtx')",
        "for name in ('tensorrt', 'other'):\n    import_module(name)",
    ],
)
def test_every_way_to_import_is_seen(source):
    assert within(imports(source), TENSORRT)


def test_only_ray_compat_names_what_is_private_to_ray():
    files = [path for place in EVERYWHERE for path in ROOT.glob(f"{place}**/*.py")]
    sources = {str(path.relative_to(ROOT)): path.read_text() for path in files}
    found = {name: private_ray_names(source) for name, source in sources.items() if re.search(r"\bray\b", source)}
    assert {name: used for name, used in found.items() if used and name not in MAY_USE_PRIVATE_RAY} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from ray._private import utils",
        "from ray.serve import _private",
        "from ray.experimental.internal_kv import internal_kv_get_gcs_client",
        "ray._private.worker.global_worker",
        "serve.delete(name, _blocking=False)",
    ],
)
def test_every_way_to_use_a_private_name_of_rays_is_seen(source):
    assert private_ray_names(source)


def test_scheduling_loads_no_device_library_through_other_modules():
    _, modules = modules_loaded_by(
        "import shardline.workers.scheduler.scheduler, shardline.workers.kv_cache.block_pool"
    )
    assert within(modules, ("ray", *CUDA, *TENSORRT)) == []


def test_help_loads_no_ray_tensorrt_or_family():
    output, modules = modules_loaded_by("from shardline.cluster.cli import main; sys.argv[1:] = ['--help']; main()")
    assert "serve" in output
    assert "shardline.cluster.cli" in modules
    assert within(modules, ("ray", *FAMILIES, *CUDA, *TENSORRT)) == []


def test_reading_a_config_loads_only_its_own_family():
    code = "from shardline.models.hub import open_checkpoint; open_checkpoint({!r}).config"
    _, modules = modules_loaded_by(code.format(str(ROOT / "benchmarks/llama-3.1-8b")))
    assert within(modules, ("ray", *FAMILIES, *CUDA, *TENSORRT)) == ["shardline.models.families.llama"]


def sources():
    return {path.relative_to(ROOT): path.read_text() for place in EVERYWHERE for path in ROOT.glob(f"{place}**/*.py")}


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path, source in sources().items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(str(path))
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def find_circle(modules):
    """Folders and modules that lie side by side, and import each other in a circle. `modules` has each one's source."""
    needs = defaultdict(set)
    for path, source in modules.items():
        own = ("shardline", *path.with_suffix("").parts)
        for imported in within(imports(source), ["shardline"]):
            pairs = enumerate(zip(own, imported.split("."), strict=False))
            if fork := next((index + 1 for index, (ours, theirs) in pairs if ours != theirs), None):
                needs[".".join(own[:fork])].add(".".join(imported.split(".")[:fork]))
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def test_no_subpackages_import_each_other_in_a_circle():
    assert find_circle(sources()) == []


def test_a_circle_through_different_modules_is_seen():
    modules = {
        Path("workers/a/one.py"): "from shardline.workers.b.one import x",
        Path("workers/b/two.py"): "def f():\n    from shardline.workers.a import two",
    }
    assert set(find_circle(modules)) == {"shardline.workers.a", "shardline.workers.b"}
