"""Reading stored responses: by their ids, and as the beginning of a later call's input."""

import json
from collections.abc import Sequence

from pydantic import TypeAdapter

from litcache.server.refusals import Refusal
from litcache.server.responses.items import InputItem, ItemReference
from litcache.server.store import ResponseStore, StoredResponse

_ITEMS = TypeAdapter(list[InputItem])


def stored(store: ResponseStore, response_id: str, param: str | None = None) -> StoredResponse:
    """A stored response. One that is not there is refused, in the name of the field `param`."""
    entry = store.get(response_id)
    if entry is None:
        cause = "It was not stored, was larger than max_body_bytes, or has made way for newer ones"
        message = f"There is no response {response_id[:60]!r}. {cause}. Send the whole conversation as input."
        raise Refusal(message, param, status=404, code="response_not_found")
    return entry


def whole_input(store: ResponseStore, previous_id: str | None, items: Sequence[InputItem]) -> list[InputItem]:
    """The conversation up to the end of the previous response, and then these items, with no references left."""
    earlier = []
    if previous_id is not None:
        entry = stored(store, previous_id, "previous_response_id")
        earlier = _ITEMS.validate_python(json.loads(entry.input) + json.loads(entry.response)["output"])
    references = [item.id for item in items if isinstance(item, ItemReference)]
    referred = _output_items(store, references)
    return earlier + [referred[item.id] if isinstance(item, ItemReference) else item for item in items]


def as_json(items: list[InputItem]) -> str:
    """The items as they are stored."""
    return json.dumps(_ITEMS.dump_python(items, exclude_defaults=True))


def _output_items(store: ResponseStore, item_ids: Sequence[str]) -> dict[str, InputItem]:
    """The stored items that have these ids. An item's id is KIND_KEY_INDEX, where its response's is resp_KEY."""
    if len(set(item_ids)) < len(item_ids):  # or a small body could stand for a huge one
        raise Refusal("input refers to one item twice. Leave one out.", "input")
    found: dict[str, InputItem] = {}
    for item_id in item_ids:
        if item_id not in found:
            key = item_id.partition("_")[2].partition("_")[0]
            output = json.loads(stored(store, f"resp_{key}", "input").response)["output"]
            found |= zip([item["id"] for item in output], _ITEMS.validate_python(output), strict=True)
        if item_id not in found:
            raise Refusal(f"There is no item {item_id[:60]!r}. Send the item itself.", "input", status=404)
    return found
