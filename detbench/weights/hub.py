"""Fetches `hf://owner/name[@revision][/file]` from Hugging Face, and explains why that fails."""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from detbench.errors import InputError, first_line, some

_DEFAULT_FILE = "model.safetensors"
_DEFAULT_REVISION = "main"
_WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".pkl", ".ckpt")
_MAX_FILES_SHOWN = 10
_HTTP_UNAUTHORISED = 401
_HTTP_FORBIDDEN = 403
# As in Hugging Face's own paths, a slash in a revision is written %2F, except in these two kinds.
_NAME = re.compile(
    r"(?P<repository>[^/@]+(?:/[^/@]+)?)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?"
    r"(?:/(?P<file>.*))?"
)
_FORM = "Write hf://OWNER/NAME, and after it @REVISION or /FILE or both, in that order."
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class _HubFile(NamedTuple):
    repository: str
    revision: str
    file: str


def fetch_from_hub(name: str) -> Path:
    """Return the cached file for what follows `hf://`, downloading it first if need be."""
    from huggingface_hub import hf_hub_download

    wanted = _parse(name)
    try:
        return Path(hf_hub_download(wanted.repository, wanted.file, revision=wanted.revision))
    except Exception as error:  # Its own errors and its HTTP client's have no common base class.
        raise InputError(f"Cannot get hf://{name}: {_explain(error, wanted)}") from None


def _parse(name: str) -> _HubFile:
    match = _NAME.fullmatch(name)
    if match is None:
        raise InputError(f"hf://{name} is not a name on Hugging Face. {_FORM}")
    revision = unquote(match["revision"] or _DEFAULT_REVISION)
    return _HubFile(match["repository"], revision, match["file"] or _DEFAULT_FILE)


def _explain(error: BaseException, wanted: _HubFile) -> str:
    """Return the cause and the fix. Some errors are subclasses of others, so the order matters."""
    from huggingface_hub import constants, errors

    page = f"{constants.ENDPOINT}/{wanted.repository}"
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error  # That the cache lacks the file is not the cause.
    elif isinstance(error, errors.EntryNotFoundError):
        return f"the repository has no file {wanted.file}. {_describe_weight_files(wanted)}"
    if isinstance(error, errors.HFValidationError):
        return f"that is not a valid name for a repository. {_FORM}"
    if isinstance(error, errors.GatedRepoError):
        return f"the repository is gated. Ask for access at {page}, and then {_LOG_IN}."
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"there is no repository {wanted.repository}, or it is private. Check the name. For a "
            f"private one, {_LOG_IN}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return (
            f"the repository has no revision {wanted.revision}. Name one of the branches, tags or "
            f"commits at {page}, or leave out @REVISION."
        )
    if isinstance(error, errors.DisabledRepoError):
        return "Hugging Face has disabled the repository. Use other weights."

    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (_HTTP_UNAUTHORISED, _HTTP_FORBIDDEN):
        return f"access is denied (HTTP {status}). Your token may be out of date: {_LOG_IN}."
    url = f"{page}/resolve/{quote(wanted.revision, safe='')}/{wanted.file}"
    by_hand = f"or fetch {url} elsewhere, and set MODEL.WEIGHT to that file."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"it is not in the cache, and offline mode is on. Unset HF_HUB_OFFLINE, {by_hand}"
    if status is not None:
        return f"the server answers with HTTP {status}. Try again later, {by_hand}"
    cause = first_line(error).rstrip(".")
    if _is_connection_failure(error):
        return (
            f"{constants.ENDPOINT} cannot be reached ({cause}), so this machine may be offline. "
            f"Check the connection and any proxy, {by_hand}"
        )
    return f"{cause}. Try again, {by_hand}"


def _is_connection_failure(error: BaseException) -> bool:
    """Go by the names of the error's classes, since each version has another HTTP client."""
    names = {kind.__name__ for kind in type(error).__mro__}
    return not names.isdisjoint({"TransportError", "ConnectionError", "Timeout"})


def _describe_weight_files(wanted: _HubFile) -> str:
    from huggingface_hub import list_repo_files

    fix = "Add one to the name, as /FILE."
    try:
        files = list_repo_files(wanted.repository, revision=wanted.revision)
    except Exception:  # The list is only a help, and a mirror may not offer it.
        return f"Its page lists the files that it has. {fix}"
    weight_files = [file for file in files if file.endswith(_WEIGHT_SUFFIXES)]
    if not weight_files:
        return "It has no weight files at all. Use another repository or revision."
    return f"Its weight files are {some(weight_files, _MAX_FILES_SHOWN)}. {fix}"
