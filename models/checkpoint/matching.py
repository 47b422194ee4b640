"""Matches a weight with the tensors that hold it, and says what is wrong with them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from shardline.models.checkpoint.safetensors_file import StoredTensor
from shardline.models.nn.weights import Source
from shardline.models.quantization.declaration import Declaration
from shardline.models.quantization.formats import Shape
from shardline.models.quantization.stored import FLOATS, StoredFormat, StoredSpec, stored_names


@dataclass(frozen=True)
class StoredWeight:
    """The tensors of one weight, by their role."""

    quantized: StoredFormat | None
    """How it is stored, or None if it is plain floating-point numbers. Quantisers leave some layers as they were."""
    tensors: Mapping[str, StoredTensor]
    problems: list[str]
    joined: Source | None = None
    """Where it lies in those tensors, if they join it with others."""


def match_source(
    source: Source, declaration: Declaration, found: Mapping[str, StoredTensor], num_experts: int
) -> StoredWeight:
    """Returns a source's own tensors or, if the checkpoint joins it with others, its part of theirs."""
    joined, shape = source.joined, source.as_stored(source.full_shape)
    if source.stored_shape is not None and source.stored_shape != shape:
        stored = match_weight(source.name, source.stored_shape, declaration, found)
        return replace(stored, tensors={role: replace(each, shape=shape) for role, each in stored.tensors.items()})
    tensors = {name: found[name] for name in declaration.tensor_names({joined.name}) & found.keys()} if joined else {}
    if not joined or not tensors:
        return match_weight(source.name, shape, declaration, found)
    if source.expert is None and joined.name not in tensors:  # The parts of a table share the scale of the whole.
        shared = {name.replace(joined.name, source.name): each for name, each in tensors.items()}
        own = {source.name: found[source.name]} if source.name in found else {}
        return match_weight(source.name, shape, declaration, own | shared)
    twice = sorted(declaration.tensor_names({source.name}) & found.keys())
    problems = [f"{found[name].name} is stored beside {found[min(tensors)].name}" for name in twice]
    if source.expert is not None:
        if wrong := [each for each in tensors.values() if each.shape[:1] != (num_experts,)]:
            problems = [f"{each.name} has shape {each.shape}, not {num_experts} experts" for each in wrong]
            return StoredWeight(None, {}, problems)
        tensors = {name: each.at(source.expert) for name, each in tensors.items()}
    if joined.name not in tensors:  # It is packed, and so never transposed.
        joined = replace(joined, is_transposed=False)
    stored = match_weight(joined.name, joined.as_stored(joined.full_shape), declaration, tensors)
    return replace(stored, problems=problems + stored.problems, joined=joined)


def wrong_constants(constants: Mapping[str, tuple[int, ...]], found: Mapping[str, StoredTensor]) -> Iterator[str]:
    """Yields a problem for each tensor of integers that follows from the config, and is stored with other values."""
    for name, values in constants.items():
        if name in found and (found[name].dtype != "I64" or found[name].read().tolist() != list(values)):
            yield f"{found[name].name} is not {list(values)}"


def match_weight(name: str, shape: Shape, declaration: Declaration, found: Mapping[str, StoredTensor]) -> StoredWeight:
    """Returns the weight in the declared format that its tensors fit, or else in the one that they come closest to."""
    present = sorted(declaration.tensor_names({name}) & found.keys())

    def match(quantized: StoredFormat | None) -> tuple[bool, int, StoredWeight]:
        names = stored_names(quantized, name) if quantized else {"data": name}
        specs = quantized.specs(*shape) if quantized else {"data": StoredSpec.of(FLOATS, *shape)}
        tensors = {role: found[each] for role, each in names.items() if each in found}
        kind = quantized.format.name if quantized else "no quantised format"
        problems = [
            *(each for role, spec in specs.items() for each in _mismatches(names[role], tensors.get(role), spec)),
            *(
                f"{found[each].name} is left over, as {name} is in {kind}"
                for each in present
                if each not in names.values()
            ),
        ]
        has_other_data = "data" in tensors and tensors["data"].dtype not in specs["data"].dtypes
        return has_other_data, len(problems), StoredWeight(quantized, tensors, problems)

    matches = []
    for candidate in (*(declaration.stored if len(shape) == 2 else ()), None):
        matches.append(match(candidate))
        if not matches[-1][2].problems:
            break
    return min(matches, key=lambda matched: matched[:2])[2]


def unexpected_tensors(
    stored: Iterable[str], known: set[str], unused: Iterable[str], declaration: Declaration
) -> list[str]:
    """Returns the stored tensors that are part of no known weight, and that no pattern of unused ones matches."""
    patterns = (*unused, *declaration.unused)
    unknown = sorted(set(stored) - declaration.tensor_names(known))
    return [name for name in unknown if not any(fnmatchcase(name, each) for each in patterns)]


def summarise(problems: Iterable[str]) -> str:
    listed = list(dict.fromkeys(problems))
    return "; ".join(listed[:5]) + (f"; and {len(listed) - 5} more" if len(listed) > 5 else "")


def _mismatches(name: str, stored: StoredTensor | None, spec: StoredSpec) -> Iterator[str]:
    if stored is None:
        if not spec.is_optional:
            yield f"{name} is missing"
    elif stored.shape not in spec.shapes:
        yield f"{stored.name} has shape {stored.shape}, not {spec.shapes_in_words}"
    elif stored.dtype not in spec.dtypes:
        yield f"{stored.name} is stored as {stored.dtype}, not one of {', '.join(spec.dtypes)}"
