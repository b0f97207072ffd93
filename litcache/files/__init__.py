"""Reading text, JSON and YAML as people save them, and writing files atomically."""

from litcache.files.atomic import check_writable, is_vacant, replacing, staging
from litcache.files.reading import MAX_TEXT_BYTES, as_path, decode_text, read_text
from litcache.files.structured import (
    check_nesting,
    parse_json,
    parse_yaml,
    plain_data,
    read_json_object,
    read_yaml_mapping,
)

__all__ = [
    "MAX_TEXT_BYTES",
    "as_path",
    "check_nesting",
    "check_writable",
    "decode_text",
    "is_vacant",
    "parse_json",
    "parse_yaml",
    "plain_data",
    "read_json_object",
    "read_text",
    "read_yaml_mapping",
    "replacing",
    "staging",
]
