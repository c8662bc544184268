"""A client for a bucket, with the credentials that the environment names and no others.

Left without any, obstore asks the cloud's metadata address. It may only where the user says so.
"""

import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import lru_cache
from typing import Any

from obstore.store import from_url

from syco.errors import SycoError

MACHINE = "SYCO_MACHINE_CREDENTIALS"

PROFILE_SECONDS = 9 * 60
"""botocore renews credentials with ten minutes left, so what it hands out lasts this long."""

Options = dict[str, Any]
Environment = Mapping[str, str]

_AMAZON = [{"access_key_id": "ACCESS_KEY_ID", "secret_access_key": "SECRET_ACCESS_KEY"}]
_GOOGLE = [
    {"bearer_token": "BEARER_TOKEN"},
    {"service_account_key": "SERVICE_ACCOUNT_KEY"},
    {"service_account": "SERVICE_ACCOUNT"},
    {"application_credentials": "APPLICATION_CREDENTIALS"},
]
_PRINCIPAL = {"client_id": "CLIENT_ID", "tenant_id": "TENANT_ID"}
_AZURE = [
    {"token": "STORAGE_TOKEN"},
    {"account_key": "STORAGE_ACCOUNT_KEY"},
    _PRINCIPAL | {"federated_token_file": "FEDERATED_TOKEN_FILE"},
    _PRINCIPAL | {"client_secret": "CLIENT_SECRET"},
    {"sas_key": "STORAGE_SAS_TOKEN"},
]


def client_for(bucket: str) -> Any:
    """`bucket` is a URL with no path. Each process has its own, as connections do not fork."""
    own = ("AWS_", "GOOGLE_", "AZURE", MACHINE)
    settings = frozenset(item for item in os.environ.items() if item[0].startswith(own) and item[1])
    return _connect(bucket, settings, os.getpid())


@lru_cache(maxsize=8)
def _connect(bucket: str, settings: frozenset[tuple[str, str]], process: int) -> Any:
    given = dict(settings)
    prefix, sets, renewing, advice = _CLOUDS.get(bucket.partition(":")[0], _CLOUDS["az"])
    complete = (
        {option: given[prefix + name] for option, name in names.items()}
        for names in sets
        if all(prefix + name in given for name in names.values())
    )
    public = {"skip_signature": True} if _on(given, f"{prefix}SKIP_SIGNATURE") else None
    access: Options = next(complete, {}) or public or renewing(given)
    if not access and not _on(given, MACHINE):
        raise SycoError(
            f"no credentials for {bucket}: set {advice}; or {prefix}SKIP_SIGNATURE=true for a "
            f"public bucket, or {MACHINE}=true for this machine's own role"
        )
    urls = [value for name, value in given.items() if name.startswith(prefix)]
    plain = any(url.startswith("http://") for url in (*urls, access.get("endpoint", "")))
    options: Any = {"client_options": {"allow_http": plain, "timeout": "10m"}, **access}
    return from_url(bucket, **options)


def _on(given: Environment, name: str) -> bool:
    return given.get(name, "").lower() == "true"


def _profile(given: Environment) -> Options:
    """A profile or a web identity: botocore knows roles, single sign-on and credential programs."""
    if not ("AWS_PROFILE" in given or {"AWS_ROLE_ARN", "AWS_WEB_IDENTITY_TOKEN_FILE"} <= {*given}):
        return {}
    try:
        import boto3
        from botocore.exceptions import BotoCoreError
        from botocore.session import Session
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ImportError:
        raise SycoError("an AWS profile or role needs boto3: pip install boto3") from None
    try:
        session = Session()
        if not _on(given, MACHINE):
            for source in ("container-role", "iam-role"):
                session.get_component("credential_provider").remove(source)
        if session.get_credentials() is None:
            raise SycoError(f"the AWS profile {session.profile} has no credentials")
        endpoint = session.get_scoped_config().get("endpoint_url")
        provider = Boto3CredentialProvider(
            boto3.Session(botocore_session=session), ttl=timedelta(seconds=PROFILE_SECONDS)
        )
    except BotoCoreError as error:
        raise SycoError(f"cannot use the AWS profile or role: {error}") from error
    named = any(name.startswith("AWS_ENDPOINT") for name in given)
    return {"credential_provider": provider} | (
        {"endpoint": endpoint} if endpoint and not named else {}
    )


def _azure_cli(given: Environment) -> Options:
    return {"use_azure_cli": True} if _on(given, "AZURE_USE_AZURE_CLI") else {}


_CLOUDS: dict[str, tuple[str, list[dict[str, str]], Callable[[Environment], Options], str]] = {
    "s3": (
        "AWS_",
        _AMAZON,
        _profile,
        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    ),
    "gs": ("GOOGLE_", _GOOGLE, lambda given: {}, "GOOGLE_APPLICATION_CREDENTIALS to a JSON file"),
    "az": ("AZURE_", _AZURE, _azure_cli, "AZURE_STORAGE_ACCOUNT_KEY, or AZURE_USE_AZURE_CLI=true"),
}
"""By scheme: the variables' prefix, the sets of them that suffice, other means, and advice."""
