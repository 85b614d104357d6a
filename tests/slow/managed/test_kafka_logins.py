"""Real OAUTHBEARER listeners. The tokens come from a stand-in, or are signed with dummy keys."""

import base64
import json

import pytest

from tests.slow.managed.token_service import ACCOUNT, SECRET
from tests.support.waiting import wait_for

pytestmark = pytest.mark.local_servers

IN_CLEAR = {"security.protocol": "SASL_PLAINTEXT"}


@pytest.fixture
def rig(managed_rig, managed):
    yield managed_rig
    for name in ("tokens", "refuse"):
        (managed.folder / name).unlink(missing_ok=True)


def use_oidc(rig, managed, tokens, secret=SECRET):
    oidc = {"method": "oidc", "client.id": "cdc", "client.secret": secret, "token.endpoint.url": tokens.url}
    client = {f"sasl.oauthbearer.{name}": value for name, value in oidc.items()} | {"sasl.mechanism": "OAUTHBEARER"}
    rig.configure(kafka={"bootstrap_servers": managed.oidc, "client": client | IN_CLEAR})


def use_cloud(rig, managed, auth):
    rig.configure(kafka={"bootstrap_servers": managed.cloud, "auth": auth, "client": IN_CLEAR})


def run(rig, exit_code=0):
    return rig.finish(rig.spawn("--until", "now", fresh=True), exit_code)


def decoded(text):
    return base64.urlsafe_b64decode(f"{text}===").decode()


@pytest.mark.parametrize("login", ["oidc", "gcp"])
def test_tokens_are_refreshed_and_their_service_may_be_away(rig, managed, tokens, give_credentials, login):
    def insert_until(condition, what):
        wait_for(lambda: rig.sql("INSERT INTO t DEFAULT VALUES") or condition(), what, 90)

    tokens.lifetime_s = 8
    give_credentials("gcp")
    use_oidc(rig, managed, tokens) if login == "oidc" else use_cloud(rig, managed, "gcp")
    rig.configure(kafka={"client": {"transaction.timeout.ms": 10_000}})
    connector = rig.start(fresh=True)
    first = len(tokens.given)
    insert_until(lambda: len(tokens.given) >= 2 * first + 1, "refreshes")
    assert "Starting again" not in connector.output()

    tokens.is_away = True
    insert_until(lambda: "Starting again" in connector.output() or connector.exit_code, "the last token to expire")
    tokens.is_away = False
    rig.sql("INSERT INTO t DEFAULT VALUES")
    count = rig.value("SELECT count(*) FROM t")
    connector.wait_until(lambda: len(rig.events("t", settled=False)) >= count, "all rows")
    output = rig.stop(connector)
    assert not any(secret in output for secret in (SECRET, tokens.given[0]))
    assert rig.ids("t") == list(range(1, count + 1))


def test_a_wrong_client_secret_is_final(rig, managed, tokens):
    use_oidc(rig, managed, tokens, "wrong")
    assert "correct the `sasl.*` properties" in run(rig, 1)


def test_msk_gets_a_signed_request(rig, managed, give_credentials):
    use_cloud(rig, managed, "aws-msk-iam")
    assert "set AWS_REGION" in run(rig, 1)
    give_credentials("aws")
    run(rig)
    rig.assert_topic_equals_table("t")
    (url,) = map(decoded, set((managed.folder / "tokens").read_text().split()))
    assert url.startswith("https://kafka.eu-west-1.amazonaws.com/?Action=kafka-cluster%3AConnect")
    assert "X-Amz-Credential=DUMMYKEY" in url

    (managed.folder / "refuse").touch()
    assert "kafka-cluster:Connect" in run(rig, 1)


def test_google_gets_the_access_token_inside_a_jwt(rig, managed, tokens, give_credentials):
    use_cloud(rig, managed, "gcp")
    assert "GOOGLE_APPLICATION_CREDENTIALS" in run(rig, 1)
    give_credentials("gcp")
    run(rig)
    (token,) = set((managed.folder / "tokens").read_text().split())
    header, claims, access_token = map(decoded, token.split("."))
    assert (json.loads(header)["alg"], json.loads(claims)["sub"]) == ("GOOG_OAUTH2_TOKEN", ACCOUNT)
    assert [access_token] == tokens.given


def test_a_wrong_secret_of_the_registry_is_final(rig, tokens):
    oauth = {"credentials.source": "OAUTHBEARER", "client.id": "cdc", "scope": "any", "issuer.endpoint.url": tokens.url}
    client = {f"bearer.auth.{name}": value for name, value in (oauth | {"logical.cluster": "one"}).items()}
    rig.configure(schema_registry={"client": client | {"bearer.auth.client.secret": "wrong"}})
    assert "`bearer.auth.*`" in run(rig, 1)
    rig.configure(schema_registry={"client": {"bearer.auth.client.secret": SECRET}})
    run(rig)
