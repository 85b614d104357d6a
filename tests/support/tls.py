"""A certificate authority of a test's own, and a registry behind TLS and basic auth."""

import base64
import datetime
import http.client
import ipaddress
import ssl
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


def make_authority(folder, name):
    """Returns the files of its certificate, and of a key and a certificate for 127.0.0.1."""
    keys, now = [ec.generate_private_key(ec.SECP256R1()) for _ in range(2)], datetime.datetime.now(datetime.UTC)
    names = [x509.Name.from_rfc4514_string(f"CN={each}") for each in (name, "server")]
    own_extensions = (
        [x509.BasicConstraints(True, None), x509.KeyUsage(*[False] * 5, True, True, False, False)],
        [x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])],
    )
    certificates = []
    for key, subject, extensions in zip(keys, names, own_extensions, strict=True):
        day = datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(names[0], subject, key.public_key(), x509.random_serial_number())
        builder = builder.not_valid_before(now - day).not_valid_after(now + day)
        identifiers = [
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(keys[0].public_key()),
        ]
        for extension in (*extensions, *identifiers):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        certificates.append(builder.sign(keys[0], hashes.SHA256()).public_bytes(PEM))
    authority, server = folder / f"{name}.pem", folder / f"{name}-server.pem"
    authority.write_bytes(certificates[0])
    private = keys[1].private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    server.write_bytes(private + certificates[1])
    return authority, server


class Gatekeeper(ThreadingHTTPServer):
    """Apicurio's own login needs an identity provider, so this proxy asks for one."""

    def __init__(self, registry, server_pem, login):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.registry, self.login = registry, login
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(server_pem)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = registry.url.replace(registry.origin, f"https://127.0.0.1:{self.server_port}")
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        request, code, answer = self.rfile.read(int(self.headers.get("Content-Length", 0))), 401, b"Unauthorized"
        if self.headers.get("Authorization") == f"Basic {base64.b64encode(self.server.login.encode()).decode()}":
            with closing(http.client.HTTPConnection("127.0.0.1", self.server.registry.port)) as connection:
                headers = {name: self.headers[name] for name in ("Content-Type", "Accept") if name in self.headers}
                connection.request(self.command, self.path, request, headers)
                response = connection.getresponse()
                code, answer = response.status, response.read()
        self.send_response(code)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass
