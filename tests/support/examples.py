"""The example configs of a manual. Most show only a few settings, so each is completed to a whole config."""

import json
import re

from ruamel.yaml import YAML

from connector.config import ConfigFile
from tests.support.rig import merged

LEAST = {"name": "shop", "postgres": {"dsn": "unused"}, "tables": ["t"], "kafka": {"bootstrap_servers": "unused"}}


def example_configs(root):
    pages = [root / "README.md", *sorted((root / "docs").glob("*.md"))]
    return [text for page in pages for text in re.findall(r"^```yaml\n(.*?)^```", page.read_text(), re.S | re.M)]


def load_example(text, folder):
    values = YAML(typ="safe").load(re.sub(r"\$\{[^}]*\}", "a-secret", text))
    registry = {"schema_registry": {"url": "http://unused"}} if "avro" in str(values.get("encoding", "avro")) else {}
    (folder / "walferry.yaml").write_text(json.dumps(merged(LEAST | registry, values)))
    return ConfigFile(folder / "walferry.yaml").settings()
