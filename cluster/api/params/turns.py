"""Builds chat messages for the APIs that list text, reasoning, calls and results side by side."""

from typing import Any


class Turns:
    """Collects chat messages. What the assistant says without interruption becomes one message."""

    def __init__(self) -> None:
        self.messages: list[dict[str, Any]] = []

    def add_content(self, role: str, content: str | list[dict[str, Any]]) -> None:
        if role == "assistant":
            self._assistant()["content"] += [{"type": "text", "text": content}] if isinstance(content, str) else content
        else:
            self.messages.append({"role": role, "content": content})

    def add_reasoning(self, text: str) -> None:
        message = self._assistant()
        message["reasoning"] = message.get("reasoning", "") + text

    def add_call(self, call_id: str, name: str, arguments: dict[str, Any]) -> None:
        self._assistant()["tool_calls"].append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def add_result(self, call_id: str, content: str | list[dict[str, Any]]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def _assistant(self) -> dict[str, Any]:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return self.messages[-1]
