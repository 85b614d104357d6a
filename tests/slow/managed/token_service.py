"""A stand-in on loopback for an OIDC server, and for the token services of Google and Azure."""

import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

KEY = rsa.generate_private_key(65537, 2048)
SECRET = "dummy-client-secret"
ACCOUNT = "cdc@dummy.iam.gserviceaccount.com"
# No library may look for credentials anywhere else, least of all at a cloud's metadata address.
SEALED = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    "NO_GCE_CHECK": "true",
    "GCE_METADATA_HOST": "127.0.0.1:1",
    "AZURE_TOKEN_CREDENTIALS": "ManagedIdentityCredential",
    "AZURE_POD_IDENTITY_AUTHORITY_HOST": "http://127.0.0.1:1",
    "no_proxy": "127.0.0.1",
}


def public_keys():
    key = jwt.algorithms.RSAAlgorithm.to_jwk(KEY.public_key(), as_dict=True)
    return json.dumps({"keys": [key | {"kid": "one", "alg": "RS256", "use": "sig"}]})


class TokenService(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/token"
        self.lifetime_s, self.is_away, self.missed, self.given, self.asked = 3600, False, 0, [], []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self, cloud, folder):
        if cloud == "azure":
            return {"IDENTITY_ENDPOINT": self.url, "IDENTITY_HEADER": "dummy"}
        if cloud == "gcp":
            pem = KEY.private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
            account = {"type": "service_account", "project_id": "dummy", "client_email": ACCOUNT}
            (folder / "key.json").write_text(json.dumps(account | {"private_key": pem.decode(), "token_uri": self.url}))
            return {"GOOGLE_APPLICATION_CREDENTIALS": str(folder / "key.json")}
        return {"AWS_ACCESS_KEY_ID": "DUMMYKEY", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_REGION": "eu-west-1"}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        service = self.server
        request = unquote(self.path + self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        if service.is_away:
            service.missed += 1
            return
        service.asked.append(request)
        now, login = int(time.time()), self.headers.get("Authorization", "").removeprefix("Basic ")
        claims = {"sub": "cdc", "aud": "kafka", "iss": "tests", "iat": now, "exp": now + service.lifetime_s}
        token = jwt.encode(claims | {"jti": str(len(service.given))}, KEY, "RS256", {"kid": "one"})
        code, answer = 401, {"error": "invalid_client"}
        if not login or base64.b64decode(login).decode().endswith(f":{SECRET}"):
            service.given.append(token)
            times = {"expires_in": service.lifetime_s, "expires_on": claims["exp"]}
            code, answer = 200, {"access_token": token, "token_type": "Bearer", **times}
        body = json.dumps(answer).encode()
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.do_POST()

    def log_message(self, *_):
        pass
