"""The user's options for a bucket: checked, completed from an AWS profile, and kept secret."""

import os
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stepwell.errors import CheckpointError

Options = dict[str, Any]
_SECRET = re.compile(r"key|secret|token|password|signature|sas|credential|header|proxy", re.I)
_ENDPOINT = re.compile(r"(?<!metadata_)(?<!msi_)(endpoint|base)(_url)?(_s3)?$", re.I)
_IN_HEADERS = re.compile(r"access_key|token$|region|account_name", re.I)
_AWS_KEYS = re.compile(r"access_key_id|skip_signature|web_identity|container_credentials", re.I)
_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_", "SERVICE_ACCOUNT")
_URL = re.compile(r"https?://[\w.\[\]:@%-]+(/[!-~]*)?", re.ASCII)


def completed(url: str, options: Mapping[str, Any]) -> Options:
    """obstore's arguments. It would take some bad values, and then panic at the first request."""
    if not isinstance(options, Mapping):
        raise CheckpointError(f"storage_options is a {type(options).__name__}; give a dict")
    for name in ("client_options", "retry_config", "config"):
        if not isinstance(options.get(name), Mapping | None):
            raise CheckpointError(f"{name} is a {type(options[name]).__name__}; give a dict")
    given = _with_profile(dict(options)) if url.startswith("s3") else dict(options)
    client = {"timeout": timedelta(minutes=2)}
    for name, value in _settings(given):
        is_endpoint = bool(_ENDPOINT.search(name)) and "use_" not in name.lower()
        if is_endpoint and value and not _URL.fullmatch(value):
            raise CheckpointError(f"{name} is no URL; write it as in https://host:9000")
        if _IN_HEADERS.search(name) and not (value.isascii() and value.isprintable()):
            raise CheckpointError(f"{name} has a line break or another odd character; remove it")
        if is_endpoint and value.startswith("http://"):
            given["client_options"] = {"allow_http": True, **(given.get("client_options") or {})}
    return given | {"client_options": client | (given.get("client_options") or {})}


def without_secrets(error: BaseException, options: Mapping[str, Any]) -> str:
    text = str(error).partition("\n\nDebug source")[0]
    secrets = [v for name, v in _settings(options) if _SECRET.search(name) and len(v) > 3]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    # A server's XML quotes the key and what was signed; a URL's query may be a signature.
    details = re.findall(r"<(?:Code|Message)>([^<\n]*)", text)
    text = re.split(r"<\?xml|<Error|<html|\n", text)[0]
    text = re.sub(r"(?<=://)[^/\s]*@|\?\S+", "", text)
    text = re.sub(
        r"Credential=[^/\s]*", "Credential=***", " ".join([text.strip(), ": ".join(details)])
    )
    return text.strip(" :.")[:600]


def _with_profile(options: Options) -> Options:
    """obstore reads nothing in ~/.aws. As for the AWS CLI, options and variables come first."""
    profile, names = options.pop("profile", None), [name for name, _ in _settings(options)]
    files = [
        Path(os.environ.get(variable, f"~/.aws/{name}")).expanduser()
        for variable, name in [
            ("AWS_CONFIG_FILE", "config"),
            ("AWS_SHARED_CREDENTIALS_FILE", "credentials"),
        ]
    ]
    has_keys = "credential_provider" in options or any(map(_AWS_KEYS.search, [*options, *names]))
    if not profile and (has_keys or not ("AWS_PROFILE" in names or any(map(Path.is_file, files)))):
        return options
    if find_spec("boto3") is None:
        raise CheckpointError("an AWS profile needs boto3; run: pip install boto3")
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        session = Session(profile=profile)
        found = {"region": session.get_config_variable("region")}
        found["endpoint"] = session.get_scoped_config().get("endpoint_url")
        # botocore renews temporary keys while they still have ten minutes or more.
        provider = Boto3CredentialProvider(session, ttl=timedelta(minutes=10))
        provider()
    except (BotoCoreError, ClientError, ValueError) as error:
        reason = f"{type(error).__name__}: {error}"
    else:
        unset = {k: v for k, v in found.items() if v and not any(k in n.lower() for n in names)}
        return {**unset, **options, "credential_provider": provider}
    raise CheckpointError(f"the AWS profile gives no credentials ({reason}); log in, or mend it")


def _settings(options: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Every text that obstore is configured with, by the name of its option or variable."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    pending = [*options.items(), *variables.items()]
    for name, value in pending:
        if isinstance(value, Mapping):
            pending += [(f"{name}.{inner}", each) for inner, each in value.items()]
        elif isinstance(value, str):
            yield str(name), value
