"""What differs when the tracking server is a Databricks workspace."""

from typing import Any

from mlflow.utils.databricks_utils import get_databricks_host_creds
from mlflow.utils.rest_utils import http_request

from autoq.errors import InputError, one_line


def is_workspace(uri: str) -> bool:
    return uri == "databricks" or uri.startswith("databricks://")


def credentials(uri: str) -> Any:
    try:
        return get_databricks_host_creds(uri)
    except Exception as error:  # each way to sign in raises its own
        raise InputError(f"there are no credentials for the workspace: {one_line(error)}") from None


def experiment_path(uri: str, name: str) -> str:
    """An experiment there is a path in the workspace. A plain name goes in the user's own folder."""
    if name.startswith("/"):
        return name
    response = http_request(credentials(uri), "/api/2.0/preview/scim/v2/Me", "GET")
    if response.status_code != 200:
        raise InputError(
            f"the workspace does not say who is signed in (status {response.status_code}); check the credentials, or "
            f"give the experiment as a path, such as /Shared/{name}"
        )
    return f"/Users/{response.json()['userName']}/{name}"
