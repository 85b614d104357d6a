"""Registers and fetches Avro schemas, and turns the registry's errors into Walferry's."""

import json
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.error import SchemaRegistryError

from connector.cloud_tokens import REFUSED_CLIENT
from connector.config.settings import RegistrySettings
from connector.errors import BadSetting, Fatal, Incompatible, MayPass, NotRegistered, TableError, Transient

log = logging.getLogger(__name__)

T = TypeVar("T")

LIMITED_S_MAX = 60.0
# The client retries only once, because the session does the retrying.
_DEFAULTS = {"timeout": 10, "max.retries": 1, "retries.wait.ms": 50}
_NUMBERS = re.compile(r"timeout|cache\..*|max\.retries|retries\..*")
_AS_A_TYPE = r'(?:(?<=[\[,])|(?<="type":)|(?<="items":))\s*'
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_TRANSIENT_STATUSES = (408, 429)
_READ_ONLY = 42205
_ONLY_LOOK_UP = "set `schema_registry.register: false`, and register what `walferry schemas` prints"


class SchemaRegistry:
    def __init__(self, settings: RegistrySettings) -> None:
        properties: dict[str, Any] = {**_DEFAULTS, **settings.client, "url": settings.url}
        for name, text in settings.client.items():
            if _NUMBERS.fullmatch(name):
                with suppress(ValueError):
                    properties[name] = float(text) if name == "timeout" else int(text)
        try:
            if "url" in settings.client or isinstance(properties["timeout"], str):
                raise ValueError("`url` belongs one level up, and `timeout` is a number of seconds")
            self._client = SchemaRegistryClient(properties)
        except (ValueError, TypeError, OSError) as error:
            raise BadSetting(
                ("schema_registry", "client"),
                f"{error}.",
                "see the properties of confluent-kafka's SchemaRegistryClient.",
            ) from None
        self.registers = settings.registers
        self._retry_after_s = 1.0
        # The client shows no header of an answer, and has no public way to its HTTP session.
        self._client._rest_client.session.event_hooks["response"].append(self._note_answer)
        self._host = urlsplit(settings.url.split(",")[0]).netloc.rpartition("@")[2]

    def register(self, subject: str, schema: str) -> int:
        """Under `register: false`, it only looks the schema up."""
        if self.registers:
            return self._ask(subject, lambda: self._client.register_schema(subject, _avro(schema)), writes=True)
        if (schema_id := self._id_of(subject, schema)) is None:
            _log_missing(subject, schema)
            raise NotRegistered(
                f"The registry lacks a schema of {subject}, and `schema_registry.register` is false.",
                "register what `walferry schemas` prints. A schema from between two migrations is only in the log of "
                "`walferry run`, after `This schema is not registered`. Register that one first.",
            )
        return schema_id

    def would_take(self, subject: str, schema: str) -> bool:
        """Raises NotRegistered as `register` does."""
        if not self.registers:
            return self.register(subject, schema) is not None
        versions = self._find(subject, lambda: self._client.get_versions(subject)) or []
        if len(versions) > 1 and not self._is_transitive(subject):
            versions = [max(versions)]
        tests = (partial(self._client.test_compatibility, subject, _avro(schema), version) for version in versions)
        return all(self._find(subject, test) is not False for test in tests) or bool(self._id_of(subject, schema))

    def reach(self) -> None:
        self._ask("the list of subjects", self._client.get_subjects)

    def schema(self, schema_id: int) -> str | None:
        return self._find(f"the schema {schema_id}", lambda: self._whole(self._client.get_schema(schema_id)))

    def forget(self) -> None:
        """Clears the client's cache, which keeps a schema even after the registry has lost it."""
        self._client.clear_caches()

    def latest(self, subject: str) -> tuple[int, str] | None:
        def read() -> tuple[int, str]:
            found = self._client.get_latest_version(subject)
            return found.schema_id or 0, self._whole(found.schema)

        return self._find(subject, read)

    def _id_of(self, subject: str, schema: str) -> int | None:
        return self._find(subject, lambda: self._client.lookup_schema(subject, _avro(schema)).schema_id)

    def _is_transitive(self, subject: str) -> bool:
        """A user who may not read the level is left to the latest version."""
        with suppress(Fatal, MayPass):
            own = self._find(subject, lambda: self._client.get_compatibility(subject))
            return str(own or self._find(subject, self._client.get_compatibility)).endswith("TRANSITIVE")
        return False

    def _whole(self, schema: Schema) -> str:
        """The schema's text, with each referenced schema inlined at its first use.

        A key's schema is stored as this text and later compared with it, so a parser must not rewrite it.
        """
        text = schema.schema_str or ""
        for reference in schema.references or ():
            part = self._whole(self._client.get_version(reference.subject or "", reference.version or 1).schema)
            namespace, _, name = map(re.escape, (reference.name or "").rpartition("."))
            text = part.join(re.split(rf'{_AS_A_TYPE}"(?:{namespace}\.)?{name}"', text, maxsplit=1))
        return text

    def _find(self, what: str, request: Callable[[], T]) -> T | None:
        """None if the registry has no such thing."""

        def unless_missing() -> T | None:
            try:
                return request()
            except SchemaRegistryError as error:
                if error.http_status_code != 404 or not _is_from_a_registry(error):
                    raise
            return None

        return self._ask(what, unless_missing)

    def _ask(self, what: str, request: Callable[[], T], *, writes: bool = False) -> T:
        """Waits out a limit on requests here, since a new session would make them all again."""
        deadline = time.monotonic() + LIMITED_S_MAX
        with self._classified(what, writes=writes):
            while True:
                try:
                    return request()
                except SchemaRegistryError as error:
                    if error.http_status_code != 429 or time.monotonic() + self._retry_after_s > deadline:
                        raise
                time.sleep(self._retry_after_s)

    def _note_answer(self, answer: Any) -> None:
        asked = answer.headers.get("Retry-After") or answer.headers.get("X-RateLimit-Reset") or ""
        self._retry_after_s = max(int(asked), 0.1) if re.fullmatch("[0-9]{1,6}", asked) else 1.0

    @contextmanager
    def _classified(self, what: str, *, writes: bool) -> Iterator[None]:
        registry = f"The schema registry at {self._host}"
        try:
            yield
        except SchemaRegistryError as error:
            status = error.http_status_code
            said = str(error.error_message)[:500]
            if status == 409:
                raise Incompatible(said) from None
            if status >= 500 or status in _TRANSIENT_STATUSES:
                raise Transient(f"{registry} answered {status}: {said}") from None
            if writes and (status == 403 or error.error_code == _READ_ONLY):
                problem = f"{registry} takes no schema for {what} from this user: {said}"
                raise TableError(problem, f"allow that, or {_ONLY_LOOK_UP}.") from None
            if status in (401, 403):
                fix = "check `basic.auth.user.info` under `schema_registry.client`, and that user's rights."
                raise Fatal(f"{registry} refused the user or the password, with {status}.", fix) from None
            if status in (402, 422):  # such as for a limit on the count of schemas
                raise TableError(f"{registry} refused {what}: {said}", "correct that in the registry.") from None
            fix = "check `schema_registry.url`. Apicurio has Confluent's API under /apis/ccompat/v6 or v7."
            may_pass = status == 404 and not _is_from_a_registry(error)
            raise (MayPass if may_pass else Fatal)(f"{registry} refused {what} with {status}: {said}", fix) from None
        except Exception as error:  # the client passes on whatever its HTTP library raises
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                fix = "name its certificate authority in `ssl.ca.location` under `schema_registry.client`."
                raise Fatal(f"{registry} has a certificate that is not accepted: {error}", fix) from None
            if refusal := re.search(REFUSED_CLIENT, str(error)):
                fix = "correct the `bearer.auth.*` properties under `schema_registry.client`."
                raise Fatal(f"The token service of the schema registry answers {refusal[0]}.", fix) from None
            raise Transient(f"Cannot reach the schema registry at {self._host}: {error!r}") from error

    def close(self) -> None:
        self._client.__exit__()


def _is_from_a_registry(error: SchemaRegistryError) -> bool:
    """A proxy also answers 404, as while the registry behind it is replaced, but it gives no error code."""
    return error.error_code not in (None, -1)


def _avro(schema: str) -> Schema:
    """Apicurio refuses a schema in which a string begins with a brace, unless that is escaped."""
    return Schema(_STRING.sub(lambda it: it[0].replace("{", r"\u007b").replace("}", r"\u007d"), schema), "AVRO")


def registration(subject: str, schema: str) -> str:
    """A line of JSON, with the very text that is looked up."""
    return json.dumps({"subject": subject, "schema": _avro(schema).schema_str})


@lru_cache(maxsize=1000)
def _log_missing(subject: str, schema: str) -> None:
    """Once, since a held table asks again and again. `walferry schemas` cannot know a table's earlier schemas."""
    log.warning("This schema is not registered: %s", registration(subject, schema))
