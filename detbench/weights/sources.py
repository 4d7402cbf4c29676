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
from detbench.files import atomic_write, missing_file
from detbench.registry import LEGACY_CATALOG
from detbench.weights.catalog import MODEL_URLS


def fetch(source: str) -> Path:
    scheme, found, name = source.partition("://")
    if not found:
        path = Path(source).expanduser()
        if path.is_dir():
            raise InputError(f"The weights {path} are a folder. Name one file in it.")
        if not path.exists():
            raise missing_file(path, "weights file")
        return path
    if scheme == "hf":
        return _from_hub(source, name)
    if scheme == "catalog":
        if own := LEGACY_CATALOG.get("ModelCatalog", name):
            return fetch(own)
        if name not in MODEL_URLS:
            near = suggest(source, (f"catalog://{known}" for known in MODEL_URLS))
            raise InputError(f"{source} is not in the catalog.{near or ' Give a path or a URL.'}")
        return download(MODEL_URLS[name])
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
    path = urlparse(url).path
    name = path.rpartition("/")[2]
    if url in MODEL_URLS.values():
        return cache_folder() / (path.replace("/", "_") if name == "model_final.pkl" else name)
    if _hash_in(name):
        return cache_folder() / name
    # Different files are published under one name, R-50.pkl for one.
    return cache_folder() / f"{hashlib.sha256(url.encode()).hexdigest()[:12]}_{name[-100:]}"


def download(url: str) -> Path:
    target = cache_path(url)
    if target.is_file():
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
    log.info(f"Downloading {url} to {target}")
    digest = hashlib.sha256()
    with urllib.request.urlopen(url, timeout=60) as response, atomic_write(target) as file:
        size = int(response.headers.get("Content-Length") or 0)
        with ProgressBar(target.name, size or None, bytes=True) as bar:
            while chunk := response.read(1 << 20):
                # Cached, a proxy's login page would fail every later run too.
                if not file.tell() and chunk.lstrip().startswith(b"<"):
                    raise ValueError("the server sent an HTML page, not weights")
                file.write(chunk)
                digest.update(chunk)
                bar.advance(len(chunk))
        if file.tell() < max(size, 1):
            raise ValueError(f"the connection ended after {file.tell()} of {size} bytes")
        expected = _hash_in(urlparse(url).path)
        if not digest.hexdigest().startswith(expected):
            raise ValueError(f"its SHA-256 hash starts {digest.hexdigest()[:8]}, not {expected}")


def _hash_in(name: str) -> str:
    """Return the start of the SHA-256 that ends a name like resnet50-19c8e357.pth, or ""."""
    match = re.search(r"-([0-9a-f]{8,64})\.\w+$", name)
    return match[1] if match and not match[1].isdigit() else ""  # All digits: a date.


def _torchvision_url(name: str) -> str:
    """Read `resnet50`, which means its first weights, or `resnet50/IMAGENET1K_V2`."""
    from torchvision import models

    architecture, _, version = name.partition("/")
    urls = {
        f"{model}/{weights.name}": weights.url
        for model in models.list_models(include=["resne*", "wide_resnet*", "*rcnn_resnet50_fpn"])
        for weights in models.get_model_weights(model)
    }
    wanted = f"{architecture}/{version or ('COCO_V1' if 'rcnn' in name else 'IMAGENET1K_V1')}"
    if wanted not in urls:
        raise InputError(
            f"torchvision has no ResNet or R-CNN weights called {name}.{suggest(wanted, urls)}"
        )
    return urls[wanted]


def _from_hub(source: str, name: str) -> Path:
    """Read `owner/model`, or `owner/model/file`."""
    from huggingface_hub import hf_hub_download

    parts = name.split("/")
    repository, file = "/".join(parts[:2]), "/".join(parts[2:]) or "model.safetensors"
    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # Its HTTP client's errors share no base with its own.
        raise InputError(
            f"Cannot get {source}: {first_line(error).rstrip('.')}. Check the name. Offline, fetch "
            f"https://huggingface.co/{repository}/resolve/main/{file} elsewhere, and set "
            "MODEL.WEIGHT to that file."
        ) from None
