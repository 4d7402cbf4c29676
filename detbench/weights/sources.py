"""Turns `MODEL.WEIGHT` into a local file, downloading it once per machine."""

import hashlib
import os
import re
import urllib.request
from http.client import HTTPException
from pathlib import Path
from urllib.parse import urlparse

from filelock import FileLock

from detbench.console import ProgressBar, log
from detbench.errors import InputError, first_line, suggest
from detbench.files import atomic_write, checked_path, missing_file
from detbench.registry import LEGACY_CATALOG
from detbench.weights.catalog import MODEL_URLS
from detbench.weights.hub import fetch_from_hub

_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 1 << 20
_MAX_NAME_LENGTH = 100  # of the part of a cached file's name that comes from its URL


def fetch(source: str) -> Path:
    """Return the local file for a path, a URL, or a catalog://, hf:// or torchvision:// name."""
    if "://" not in source:
        return _local_file(source)
    scheme, _, name = source.partition("://")
    if scheme == "hf":
        return fetch_from_hub(name)
    if scheme == "catalog":
        return _from_catalog(source, name)
    if scheme == "torchvision":
        return download(_torchvision_url(name))
    if scheme in ("http", "https"):
        return download(source)
    raise InputError(
        f"The weights {source} have an unknown scheme. Give a path, an http(s) URL, or a name "
        "after catalog://, hf:// or torchvision://."
    )


def cache_folder() -> Path:
    """Return maskrcnn-benchmark's cache, so that what it downloaded is found."""
    home = Path(os.environ.get("TORCH_HOME") or "~/.torch")
    return Path(os.environ.get("TORCH_MODEL_ZOO") or home / "models").expanduser()


def cache_path(url: str) -> Path:
    """Return where a URL's file is kept. The catalog's files have maskrcnn-benchmark's names."""
    path = urlparse(url).path
    name = path.rpartition("/")[2]
    if url in MODEL_URLS.values():
        if name == "model_final.pkl":  # Every detector in the catalog is called this.
            name = path.replace("/", "_")
        return cache_folder() / name
    if _hash_in_name(name) is not None:
        return cache_folder() / name
    # Different files are published under one name, such as R-50.pkl.
    url_hash = hashlib.sha256(url.encode()).hexdigest()[:12]
    return cache_folder() / f"{url_hash}_{name[-_MAX_NAME_LENGTH:]}"


def download(url: str) -> Path:
    """Return a URL's file from the cache, downloading it first if it is not there."""
    try:
        target = cache_path(url)
    except ValueError as error:
        raise InputError(f"{url} is not a valid URL: {first_line(error)}. Correct it.") from None
    if os.path.isfile(target):
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.parent / ".lock"):
            if not target.is_file():  # Another rank may have been first.
                _transfer(url, target)
    except (OSError, HTTPException, ValueError) as error:
        cause = first_line(error).strip("<>")
        raise InputError(
            f"Cannot download {url}: {cause}. Try again, or fetch it elsewhere and save it as "
            f"{target}, or set MODEL.WEIGHT to a local file."
        ) from None
    return target


def _transfer(url: str, target: Path) -> None:
    """Download a file. Nothing is kept if it is a web page, is cut short or has a wrong hash."""
    log.info(f"Downloading {url} to {target}")
    digest = hashlib.sha256()
    with (
        urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
        atomic_write(target) as file,
    ):
        size = int(response.headers.get("Content-Length") or 0)
        with ProgressBar(target.name, size or None, bytes=True) as bar:
            while chunk := response.read(_CHUNK_BYTES):
                # A proxy's login page in the cache would make every later run fail too.
                if file.tell() == 0 and chunk.lstrip().startswith(b"<"):
                    raise ValueError("the server sent an HTML page, not weights")
                file.write(chunk)
                digest.update(chunk)
                bar.advance(len(chunk))
        if file.tell() < max(size, 1):
            raise ValueError(f"the connection ended after {file.tell()} of {size} bytes")
        expected = _hash_in_name(urlparse(url).path)
        if expected is not None and not digest.hexdigest().startswith(expected):
            raise ValueError(f"its SHA-256 hash starts {digest.hexdigest()[:8]}, not {expected}")


def _hash_in_name(name: str) -> str | None:
    """Return the start of the SHA-256 hash that ends a name like resnet50-19c8e357.pth."""
    match = re.search(r"-([0-9a-f]{8,64})\.\w+$", name)
    if match is None or match[1].isdigit():  # Digits alone are taken for a date.
        return None
    return match[1]


def _local_file(source: str) -> Path:
    path = checked_path(source, "weights file")
    if path.is_dir():
        raise InputError(f"The weights {path} are a folder. Name one file in it.")
    if not path.exists():
        raise missing_file(path, "weights file")
    if not path.is_file():
        raise InputError(f"The weights {path} are a device or a pipe. Give the path of a file.")
    return path


def _from_catalog(source: str, name: str) -> Path:
    """Fetch a name from the user's `PATHS_CATALOG` file or, failing that, from our catalog."""
    if users_source := LEGACY_CATALOG.get("ModelCatalog", name):
        return fetch(users_source)
    if name not in MODEL_URLS:
        suggestion = suggest(source, (f"catalog://{known}" for known in MODEL_URLS))
        raise InputError(f"{source} is not in the catalog.{suggestion or ' Give a path or a URL.'}")
    return download(MODEL_URLS[name])


def _torchvision_url(name: str) -> str:
    """Return the URL of `resnet50/IMAGENET1K_V2`, or of the first version for `resnet50`."""
    from torchvision import models

    urls: dict[str, str] = {}
    for model in models.list_models(include=["resne*", "wide_resnet*", "*rcnn_resnet50_fpn"]):
        for weights in models.get_model_weights(model):
            urls[f"{model}/{weights.name}"] = weights.url

    architecture, _, version = name.partition("/")
    if not version:
        version = "COCO_V1" if "rcnn" in name else "IMAGENET1K_V1"
    wanted = f"{architecture}/{version}"
    if wanted not in urls:
        raise InputError(
            f"torchvision has no ResNet or R-CNN weights called {name}.{suggest(wanted, urls)}"
        )
    return urls[wanted]
