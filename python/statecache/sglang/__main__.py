"""Prints the flags that turn statecache on in SGLang."""

import argparse
import json
from typing import Any

from .._errors import InvalidArgumentError
from ._flags import LOADING, options_of


def _option(text: str) -> tuple[str, Any]:
    name, has_value, value = text.partition("=")
    if not has_value:
        raise argparse.ArgumentTypeError(f"{text!r} has no value; expected OPTION=VALUE")
    is_json = value[:1] in ("{", "[") or name.startswith(("events", "prefetch_")) or name.endswith("_timeout")
    try:
        return name, json.loads(value) if is_json else value
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"the value of {name!r} isn't JSON: {error}") from None


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m statecache.sglang",
        description="Prints the flags that turn statecache on in SGLang, for use as $(...) in a shell.",
        epilog="""example: python -m statecache.sglang namespace=chat 'storage={"cache_type_k": "q8_0"}'""",
    )
    parser.add_argument("options", nargs="*", type=_option, metavar="OPTION=VALUE", help="see docs/sglang.md")
    config = LOADING | dict(parser.parse_args().options)
    try:
        options_of(config, "the command").client()
    except InvalidArgumentError as error:
        parser.error(str(error))
    # One word with nothing that a shell would expand, so that $(...) needs no quotes.
    text = json.dumps(config, separators=(",", ":"))
    for special in " *?":
        text = text.replace(special, f"\\u{ord(special):04x}")
    flags = "--enable-hierarchical-cache --page-size 64 --hicache-storage-backend dynamic"
    print(flags, "--hicache-storage-backend-extra-config", text)


if __name__ == "__main__":
    main()
