import os
import subprocess
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from connector.sandbox import Sandbox, programs
from connector.sandbox.processes import free_port
from connector.sandbox.servers import Kafka
from tests.slow.managed import token_service
from tests.support.rig import Rig

OAUTH = "org.apache.kafka.common.security.oauthbearer"


@pytest.fixture(scope="session")
def managed():
    """A broker with a topic policy, a listener that checks OIDC tokens, and one that takes any token."""
    with Sandbox(18) as sandbox:
        folder, java, jars = sandbox.supervisor.folder / "managed", programs.java(with_compiler=True), programs.kafka()
        source = Path(__file__).with_name("Managed.java")
        subprocess.run([java.with_name("javac"), "-proc:none", "-cp", f"{jars}/*", "-d", folder, source], check=True)
        (keys := folder / "keys.json").write_text(token_service.public_keys())

        sandbox.kafka.process.end()
        kafka = sandbox.kafka = Kafka(sandbox.supervisor, java, jars, full_speed=False)
        kafka.java_options = ["-cp", f"{jars}/*:{folder}", f"-Dmanaged.folder={folder}"]
        kafka.java_options.append(f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={keys.as_uri()}")
        oidc, cloud = (f"127.0.0.1:{free_port()}" for _ in range(2))
        kafka.appended = {
            **dict.fromkeys(("listeners", "advertised.listeners"), f"OIDC://{oidc},CLOUD://{cloud}"),
            "listener.security.protocol.map": "OIDC:SASL_PLAINTEXT,CLOUD:SASL_PLAINTEXT",
            "create.topic.policy.class.name": "Managed$Policy",
            "sasl.enabled.mechanisms": "OAUTHBEARER",
            "connections.max.reauth.ms": "4000",
            "sasl.oauthbearer.jwks.endpoint.url": keys.as_uri(),
            "sasl.oauthbearer.expected.audience": "kafka",
            "sasl.oauthbearer.expected.issuer": "tests",
        }
        for name, checker in (("oidc", f"{OAUTH}.OAuthBearerValidatorCallbackHandler"), ("cloud", "Managed$AnyToken")):
            start = f"listener.name.{name}.oauthbearer.sasl"
            kafka.appended[f"{start}.jaas.config"] = f"{OAUTH}.OAuthBearerLoginModule required;"
            kafka.appended[f"{start}.server.callback.handler.class"] = checker
        kafka.start()
        yield SimpleNamespace(sandbox=sandbox, folder=folder, oidc=oidc, cloud=cloud)


@pytest.fixture
def managed_rig(managed):
    with closing(Rig(managed.sandbox)) as own:
        own.sql("CREATE TABLE t (id serial PRIMARY KEY); INSERT INTO t DEFAULT VALUES")
        yield own
        own.end_connectors()


@pytest.fixture
def tokens(monkeypatch):
    """Only a connector that is started `fresh` gets the environment."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "IDENTITY_", "MSI_"))]:
        monkeypatch.delenv(name)
    for name, value in token_service.SEALED.items():
        monkeypatch.setenv(name, value)
    with token_service.TokenService() as service:
        yield service
        service.shutdown()


@pytest.fixture
def give_credentials(tokens, monkeypatch, tmp_path):
    def give(auth):
        for name, value in tokens.environment(auth, tmp_path).items():
            monkeypatch.setenv(name, value)

    return give
