"""Names and values as a config file needs them written."""

import json
import re


def name_part(name: str) -> str:
    return name if re.fullmatch(r"\w+", name) else '"' + name.replace('"', '""') + '"'


def scalar(text: str) -> str:
    """As YAML, and safe from the expansion of references."""
    plain = re.fullmatch(r"[A-Za-z][\w.*/@:,=?&%-]*[\w*]", text, re.ASCII) and text.lower() not in (
        "null",
        "true",
        "false",
    )
    if plain:
        return text
    quoted = json.dumps(text.replace("${", "$${"), ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)
