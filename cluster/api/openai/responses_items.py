"""The items in the input of /v1/responses, and the chat messages that they become."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from shardline.cluster.api.openai.responses_tools import CUSTOM_KEY, qualified_name
from shardline.cluster.api.params.conversation import Content, Text, ToolResult, as_content, joined
from shardline.cluster.api.params.parameters import Items, Omitted, Parameters, by_type
from shardline.cluster.api.params.tools import Arguments
from shardline.cluster.api.params.turns import Turns

HOSTED_ITEMS = ("web_search_", "file_search_", "tool_search_", "code_interpreter_", "image_generation_", "mcp_")
"""The beginnings of the types of items that hosted tools have left in a conversation."""


class Item(Parameters):
    HARMLESS = frozenset({"id", "status", "phase"})


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(Item):
    HARMLESS = Item.HARMLESS | {"parsed_arguments"}

    type: Literal["function_call"]
    call_id: str
    namespace: str | None = None
    name: str
    arguments: Arguments


class CustomCallItem(Item):
    type: Literal["custom_tool_call"]
    call_id: str
    namespace: str | None = None
    name: str
    input: str


class ResultItem(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: ToolResult


class ReasoningItem(Item):
    HARMLESS = Item.HARMLESS | {"summary", "encrypted_content"}

    type: Literal["reasoning"]
    content: Text = Field(default_factory=list)


class ItemReference(Parameters):
    """Stands for an item in the output of a stored response."""

    type: Literal["item_reference"]
    id: str


def _with_reference_type(item: object) -> object:
    """Returns the item with its type, which both a message and a reference may leave out."""
    if isinstance(item, dict) and [key for key, value in item.items() if value is not None] == ["id"]:
        return item | {"type": "item_reference"}
    return item


SCHEMAS = (MessageItem, CallItem, CustomCallItem, ResultItem, ReasoningItem, ItemReference)
AnyItem = Annotated[
    MessageItem | CallItem | CustomCallItem | ResultItem | ReasoningItem | ItemReference | Omitted,
    by_type(*SCHEMAS, omits=lambda tag: tag.startswith(HOSTED_ITEMS)),
    BeforeValidator(_with_reference_type),
]


class StoredOutput(Parameters):
    items: Items[AnyItem]


def add_item(turns: Turns, item: AnyItem) -> None:
    match item:
        case MessageItem():
            turns.add_content(item.role, as_content(item.content))
        case ReasoningItem():
            turns.add_reasoning(joined(item.content))
        case CallItem():
            turns.add_call(item.call_id, qualified_name(item.namespace, item.name), item.arguments)
        case CustomCallItem():
            turns.add_call(item.call_id, qualified_name(item.namespace, item.name), {CUSTOM_KEY: item.input})
        case ResultItem():
            turns.add_result(item.call_id, as_content(item.output))
