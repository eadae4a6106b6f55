"""moto's KMS and STS on loopback, behind the checks that AWS makes and moto does not.

usage: server.py FOLDER

While FOLDER/down exists, KMS fails. STS and the agent at /credentials grant credentials for the token in
FOLDER/token, and those expire when it is replaced.
"""

import re
import secrets
import sys
from datetime import datetime, timedelta, timezone
from io import BytesIO
from json import dumps, loads
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.utils import Prehashed
from moto.kms import utils
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

# moto ignores MessageType and hashes every message. AWS signs a DIGEST as it is.
utils.hashes = SimpleNamespace(
    **{it.__name__: lambda it=it: Prehashed(it()) for it in (hashes.SHA256, hashes.SHA384, hashes.SHA512)}
)

FOLDER = Path(sys.argv[1])
MOTO = DomainDispatcherApplication(create_backend_app)
# By access key: its source, its secret, its session token, and the token that it was granted for.
GRANTS = {"static": ("environment", "static-secret-key", None, None)}


def current_token():
    return (FOLDER / "token").read_text().strip()


def say(line):
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


def moto(request):
    return Response.from_app(MOTO, {**request.environ, "wsgi.input": BytesIO(request.get_data())}, buffered=True)


def grant(source, key, secret, session):
    GRANTS[key] = (source, secret, session, current_token())
    say(f"granted {secret} {session}")


def agent(request):
    if request.headers.get("Authorization") != current_token():
        return Response("unknown token", 400)
    key, secret, session = (secrets.token_hex(16) for _ in range(3))
    grant("agent", key, secret, session)
    end = (datetime.now(timezone.utc) + timedelta(hours=6)).strftime("%Y-%m-%dT%H:%M:%SZ")
    return Response(dumps({"AccessKeyId": key, "SecretAccessKey": secret, "Token": session, "Expiration": end}))


def sts(request):
    if parse_qs(request.get_data(as_text=True)).get("WebIdentityToken") != [current_token()]:
        return Response("<ErrorResponse><Error><Code>InvalidIdentityToken</Code></Error></ErrorResponse>", 400)
    response = moto(request)
    names = ("AccessKeyId", "SecretAccessKey", "SessionToken")
    grant("sts", *(re.search(f"<{name}>(.*?)<", response.get_data(as_text=True))[1] for name in names))
    return response


def kms(request):
    def refuse(code, status=400):
        return Response(dumps({"__type": code}), status)

    header = re.search(r"Credential=(\w+)/(.*?),\s*SignedHeaders=(.*?),\s*Signature=(\w+)", request.headers["Authorization"])
    key, scope, names, signature = header.groups()
    if key == "admin":
        return moto(request)
    if (FOLDER / "down").exists():
        return refuse("KMSInternalException", 500)
    source, secret, session, token = GRANTS.get(key, (None,) * 4)
    if not source or request.headers.get("X-Amz-Security-Token") != session:
        return refuse("UnrecognizedClientException")
    if token not in (None, current_token()):
        return refuse("ExpiredTokenException")

    signed = AWSRequest("POST", request.url, {name: request.headers[name] for name in names.split(";")}, request.get_data())
    signed.context["timestamp"] = request.headers["X-Amz-Date"]
    signer = SigV4Auth(Credentials(key, secret), "kms", scope.split("/")[1])
    if signer.signature(signer.string_to_sign(signed, signer.canonical_request(signed)), signed) != signature:
        return refuse("InvalidSignatureException")
    action = request.headers["X-Amz-Target"].removeprefix("TrentService.")
    if action == "Sign" and loads(request.get_data()).get("MessageType") != "DIGEST":
        return refuse("ValidationException")
    say(f"{action} by {source}")
    return moto(request)


@Request.application
def serve(request):
    if request.path == "/credentials":
        return agent(request)
    return kms(request) if "X-Amz-Target" in request.headers else sts(request)


server = make_server("127.0.0.1", 0, serve, threaded=True)
say(f"listening on 127.0.0.1:{server.port} now")
server.serve_forever()
