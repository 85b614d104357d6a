"""A stand-in before a real server asks for a password in clear, as the clouds do, and judges the token itself."""

import socket
import socketserver
import threading
from contextlib import suppress
from urllib.parse import parse_qs

import jwt
import pytest

from tests.support.waiting import wait_for

pytestmark = pytest.mark.local_servers

REFUSAL = b'SFATAL\0C28000\0MPAM authentication failed for user "postgres"\0\0'


class Login(socketserver.BaseRequestHandler):
    def handle(self):
        client, gate = self.request, self.server
        with suppress(OSError), socket.create_connection(("127.0.0.1", gate.postgres_port)) as server:
            startup = self.message(0)
            client.sendall(b"R" + (8).to_bytes(4) + (3).to_bytes(4))
            gate.passwords.append(self.message(1)[5:-1].decode())
            if gate.refuses:
                client.sendall(b"E" + (4 + len(REFUSAL)).to_bytes(4) + REFUSAL)
                return
            server.sendall(startup)
            threading.Thread(target=self.relay, args=[server, client], daemon=True).start()
            self.relay(client, server)

    def message(self, tag_bytes):
        head = self.request.recv(tag_bytes + 4, socket.MSG_WAITALL)
        return head + self.request.recv(max(int.from_bytes(head[tag_bytes:]) - 4, 0), socket.MSG_WAITALL)

    def relay(self, source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def gate(cluster):
    rig = cluster.rig
    (cluster.primary.data / "pg_hba.conf").write_text("host all all 127.0.0.1/32 trust\n")
    rig.sql("SELECT pg_reload_conf(); CREATE TABLE t (id serial PRIMARY KEY); INSERT INTO t DEFAULT VALUES")
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Login) as server:
        server.daemon_threads, server.passwords, server.refuses = True, [], False
        server.postgres_port = cluster.primary.port
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"host=127.0.0.1 port={server.server_address[1]} dbname={rig.name} user=postgres"
        rig.configure(postgres={"dsn": f"{address} sslmode=disable gssencmode=disable"})
        yield server
        server.shutdown()


def expiry(auth, token):
    if auth == "aws-rds-iam":
        return parse_qs(token.partition("?")[2])["X-Amz-Date"]
    return jwt.decode(token, options={"verify_signature": False})["exp"]


@pytest.mark.parametrize(
    ("auth", "fix"),
    [("aws-rds-iam", "rds.iam_auth_for_replication"), ("gcp", "cloudsql.iam_authentication"), ("azure", "Entra role")],
)
def test_each_connection_has_a_fresh_token_and_a_refusal_is_final(cluster, gate, tokens, give_credentials, auth, fix):
    def has_newer_token():
        rig.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_replication")
        return expiry(auth, gate.passwords[-1]) > expiry(auth, gate.passwords[0])

    rig, tokens.lifetime_s = cluster.rig, 5
    give_credentials(auth)
    rig.configure(postgres={"auth": auth})
    connector = rig.start(fresh=True)
    wait_for(has_newer_token, "a newer token")
    rig.sql("INSERT INTO t DEFAULT VALUES")
    rig.wait_for_events("t", 2)
    if auth == "aws-rds-iam":
        assert gate.passwords[0].startswith(f"127.0.0.1:{gate.server_address[1]}/?Action=connect&DBUser=postgres&")
    else:
        assert set(gate.passwords) <= set(tokens.given)
        assert auth == "gcp" or "ossrdbms-aad" in tokens.asked[0]

    gate.refuses = True
    rig.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_replication")
    output = rig.finish(connector, 1)
    assert (fix in output, gate.passwords[0] in output) == (True, False)


def test_a_token_service_that_is_away_is_waited_for_once_the_connector_has_run(cluster, gate, tokens, give_credentials):
    rig, tokens.lifetime_s, tokens.is_away = cluster.rig, 5, True
    give_credentials("gcp")
    rig.configure(postgres={"auth": "gcp"})
    assert "Cannot get a token" in rig.finish(rig.spawn(fresh=True), 1)
    tokens.is_away = False
    connector = rig.start(fresh=True)
    tokens.is_away = True
    rig.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_replication; INSERT INTO t DEFAULT VALUES")
    rig.wait_for_log(connector, "Cannot get a token", 2)
    tokens.is_away = False
    rig.wait_for_events("t", 2)


def test_a_token_is_not_sent_in_clear_unless_the_dsn_says_so(rig, give_credentials):
    give_credentials("aws")
    rig.configure(postgres={"auth": "aws-rds-iam"})
    assert "does not support SSL" in rig.finish(rig.spawn(fresh=True), 1)
    rig.configure(postgres={"dsn": f"{rig.settings['postgres']['dsn']}?sslrootcert=system"})
    assert "does not support SSL" in rig.finish(rig.spawn(fresh=True), 1)
