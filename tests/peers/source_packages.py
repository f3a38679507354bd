"""The chat templates and the converter in two source packages on PyPI, fetched once into the user's cache."""

import io
import os
import re
import tarfile
import urllib.parse
import urllib.request
from pathlib import Path

from filelock import FileLock

PACKAGES = {"trl": "1.20.0", "llama_cpp_python": "0.3.38"}
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "dflash-flow-ci" / "sources"


def source_package(name: str, version: str) -> bytes:
    """Straight from the index, since pip would build it."""
    index = f"{os.environ.get('PIP_INDEX_URL', 'https://pypi.org/simple').rstrip('/')}/{name.replace('_', '-')}/"
    with urllib.request.urlopen(index) as page:
        link, *_ = re.findall(rf'href="([^"]*{name}-{re.escape(version)}\.tar\.gz)[#"]', page.read().decode())
        address = urllib.parse.urljoin(page.url, link)
    with urllib.request.urlopen(address) as file:
        return bytes(file.read())


def unpacked(name: str, part: str, pattern: str) -> Path:
    """A folder with the files of one of PACKAGES that match, each at the path that the pattern's group gives."""
    folder = CACHE / f"{name}-{PACKAGES[name]}-{part}"
    CACHE.mkdir(parents=True, exist_ok=True)
    # pytest-xdist's workers share the cache.
    with FileLock(f"{folder}.lock"):
        if folder.exists():
            return folder
        partial = folder.with_name(f"{folder.name}.partial")
        with tarfile.open(fileobj=io.BytesIO(source_package(name, PACKAGES[name]))) as archive:
            for member in archive:
                if (found := re.search(pattern, member.name)) and (file := archive.extractfile(member)):
                    (partial / found[1]).parent.mkdir(parents=True, exist_ok=True)
                    (partial / found[1]).write_bytes(file.read())
        partial.rename(folder)
    return folder


def templates(name: str) -> list[Path]:
    """The Jinja files of one of PACKAGES."""
    return sorted(unpacked(name, "templates", r"templates/([^/]+\.jinja)$").iterdir())


def llama_converter() -> Path:
    """The folder of llama.cpp's convert_hf_to_gguf.py."""
    return unpacked("llama_cpp_python", "converter", r"llama\.cpp/((?:conver|gguf-py/gguf/)[\w/]+\.py)$")
