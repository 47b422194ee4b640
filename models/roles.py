"""Clients send any order of roles. Some templates, such as Gemma's and Mistral's, take only strict turns."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from shardline.models.chat_template import ChatTemplate
from shardline.models.errors import InputError

# By role: a conversation in which it speaks twice in a row.
REPEATS = {"system": ("system", "system", "user"), "user": ("user", "user")}
EARLY_SYSTEM = ("system", "user")
LATE_SYSTEM = ("user", "assistant", "system", "user")


def fit_roles(template: ChatTemplate, messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Changes only what the template would refuse or drop: a system message that has no place there is said by the
    user, and neighbours of one role become one message."""
    fitted: list[dict[str, Any]] = []
    for message in messages:
        role, before = message["role"], fitted[-1]["role"] if fitted else None
        if role == "system" and not _takes(template, EARLY_SYSTEM if before in (None, "system") else LATE_SYSTEM):
            role = "user"
        if role == before and role in REPEATS and not _takes(template, REPEATS[role]):
            fitted[-1]["content"].append(message["content"])
        else:
            fitted.append({**message, "role": role, "content": [message["content"]]})
    return [message | {"content": "\n\n".join(message["content"])} for message in fitted]


@lru_cache(maxsize=256)
def _takes(template: ChatTemplate, roles: tuple[str, ...]) -> bool:
    """Nothing can be learnt from a template that fails even the simplest conversation."""
    return _shows_all(template, roles) or not _shows_all(template, ("user",))


def _shows_all(template: ChatTemplate, roles: tuple[str, ...]) -> bool:
    messages = [{"role": role, "content": f"(message {i})"} for i, role in enumerate(roles)]
    try:
        prompt = template.render(messages, add_generation_prompt=True, variables={})
    except InputError:
        return False
    return all(message["content"] in prompt for message in messages)
