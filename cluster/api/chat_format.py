"""The answers of /v1/chat/completions."""

from collections import Counter
from typing import Any

from shardline.cluster.api.answer import Answer
from shardline.cluster.api.call import Call
from shardline.cluster.api.choice import Choice, Delta
from shardline.cluster.api.openai_format import OpenAiFormat
from shardline.cluster.api.prompting import GenerationRequest
from shardline.cluster.api.scores import chat_logprobs
from shardline.cluster.api.tools import new_call_id


class ChatFormat(OpenAiFormat):
    ID_PREFIX, BODY_OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    PLAIN_PIECE = b'"delta":{"content":%b}'

    def __init__(self, call: Call[GenerationRequest], answer: Answer) -> None:
        super().__init__(call, answer)
        self._num_calls: Counter[int] = Counter()

    def whole(self, choice: Choice, delta: Delta) -> dict[str, Any]:
        members = self._members(choice, delta)
        for call in members.get("tool_calls", ()):
            del call["index"]
        return {"message": {"role": "assistant", "content": None if members else "", "refusal": None, **members}}

    def piece(self, choice: Choice, delta: Delta) -> dict[str, Any]:
        return {"delta": self._members(choice, delta) or {"content": ""}}

    def logprobs(self, choice: Choice, delta: Delta) -> dict[str, Any]:
        scores = [score for score in delta.scores if score.token_id not in choice.prompt.stop_token_ids]
        return chat_logprobs(scores, self._call.text.require_tokenizer("messages"))

    def opening(self) -> bytes:
        members = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        choices = self._answer.choices
        return b"".join(self._event([{"index": choice.index, **members}], has_usage=False) for choice in choices)

    def _members(self, choice: Choice, delta: Delta) -> dict[str, Any]:
        content = reasoning = ""
        calls: dict[int, dict[str, Any]] = {}
        for part in delta.parts:
            self._num_calls[choice.index] += part.kind == "call"
            index = self._num_calls[choice.index] - 1
            match part.kind:
                case "text":
                    content += part.text
                case "reasoning":
                    reasoning += part.text
                case "call":
                    function = {"name": part.text, "arguments": ""}
                    calls[index] = {
                        "index": index,
                        "id": new_call_id("call_"),
                        "type": "function",
                        "function": function,
                    }
                case "arguments":
                    call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
                    call["function"]["arguments"] += part.text
        # Clients are split between the two names for reasoning.
        members = {"content": content, "reasoning": reasoning, "reasoning_content": reasoning}
        return {key: value for key, value in {**members, "tool_calls": list(calls.values())}.items() if value}
