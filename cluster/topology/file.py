"""Opens and writes topology files."""

import os.path
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import yaml
from pydantic import ValidationError

from shardline.cluster.topology.checks import check_model
from shardline.cluster.topology.document import Document
from shardline.cluster.topology.problems import Problem, explain
from shardline.cluster.topology.spec import VERSION, ModelSpec, Topology
from shardline.models.errors import InputError


def load_topology(path: Path, device: str | None = None) -> Topology:
    """Raises one InputError for everything that is wrong. `device` replaces the device of every model."""
    document = Document(path)
    _refuse_newer_version(document)
    problems = [*document.problems, *_repeated_names(document)]
    try:
        topology = Topology.model_validate(document.data)
    except ValidationError as error:
        problems += explain(error)
    models = []
    for index, written in _valid_models(document):
        model = written.model_copy(
            update={"checkpoint": locate(written.checkpoint, path.parent), "device": device or written.device}
        )
        if written.chat_template is not None:
            model = model.model_copy(update={"chat_template": str(_beside(path.parent, written.chat_template))})
        found = _check_not_shadowed(model) or check_model(model)
        problems += [Problem(("models", index, *problem.place), problem.text) for problem in found]
        models.append(model)
    if problems:
        raise document.error(problems)
    return topology.model_copy(update={"models": tuple(models)})


def save_topology(topology: Topology, path: Path, comment: str) -> None:
    """Writes the keys that were set, and never over another file."""
    text = yaml.safe_dump(topology.model_dump(mode="json", exclude_unset=True), sort_keys=False, allow_unicode=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write("".join(f"# {line}\n" for line in comment.splitlines()) + text)
    except FileExistsError:
        raise InputError(f"{path} exists already. Remove it, or choose another name.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None


def locate(checkpoint: str, base: Path) -> str:
    """A folder as an absolute path, since ranks run elsewhere; a Hub id as it is."""
    folder = _beside(base, checkpoint)
    exists = os.path.exists(folder)  # noqa: PTH110 - Path raises for a name that is too long
    return str(folder) if exists or checkpoint.startswith((".", "/", "~")) else checkpoint


def _beside(base: Path, name: str) -> Path:
    return base.absolute() / os.path.expanduser(name)  # noqa: PTH111 - Path raises for an unknown user


def _refuse_newer_version(document: Document) -> None:
    """Alone, since the rest of such a file may be right for the release that it was written for."""
    version = document.data.get("version") if isinstance(document.data, dict) else None
    with suppress(ValueError):
        if isinstance(version, str) and int(version) > VERSION:
            cause = f"This file is version {version}, and this release reads version {VERSION}. Upgrade Shardline."
            raise document.error([Problem(("version",), cause)])


def _entries(document: Document) -> list[object]:
    models = document.data.get("models") if isinstance(document.data, dict) else None
    return models if isinstance(models, list) else []


def _repeated_names(document: Document) -> Iterator[Problem]:
    first: dict[str, int] = {}
    for index, entry in enumerate(_entries(document)):
        name = entry.get("name") if isinstance(entry, dict) else None
        if isinstance(name, str) and (earlier := first.setdefault(name, index)) != index:
            line = document.line(("models", earlier))
            yield Problem(("models", index, "name"), f"The model on line {line} is also named '{name}'. Rename one.")


def _valid_models(document: Document) -> Iterator[tuple[int, ModelSpec]]:
    """These can be checked against their checkpoints whatever is wrong with the others."""
    for index, entry in enumerate(_entries(document)):
        with suppress(ValidationError):
            yield index, ModelSpec.model_validate(entry)


def _check_not_shadowed(model: ModelSpec) -> list[Problem]:
    """What reads as a Hub id from the file's folder must not open a folder of the current directory."""
    if (folder := locate(model.checkpoint, Path.cwd())) == model.checkpoint:
        return []
    cause = f"Folders are relative to the topology file, and {model.checkpoint} is in the current directory instead."
    return [Problem(("checkpoint",), f"{cause} Write {folder}, or run from elsewhere if you mean the Hub model.")]
