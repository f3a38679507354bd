"""The chat templates in two source packages on PyPI, fetched once into the user's cache."""

import io
import os
import re
import tarfile
import urllib.parse
import urllib.request
from pathlib import Path

PACKAGES = {"trl": "1.20.0", "llama_cpp_python": "0.3.38"}
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "dflash-flow-ci" / "templates"


def source_package(name: str, version: str) -> bytes:
    """Straight from the index, since pip would build it."""
    index = f"{os.environ.get('PIP_INDEX_URL', 'https://pypi.org/simple').rstrip('/')}/{name.replace('_', '-')}/"
    with urllib.request.urlopen(index) as page:
        link, *_ = re.findall(rf'href="([^"]*{name}-{re.escape(version)}\.tar\.gz)[#"]', page.read().decode())
        address = urllib.parse.urljoin(page.url, link)
    with urllib.request.urlopen(address) as file:
        return bytes(file.read())


def templates(name: str) -> list[Path]:
    """The Jinja files of one of PACKAGES."""
    folder = CACHE / f"{name}-{PACKAGES[name]}"
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.partial")
        partial.mkdir(parents=True, exist_ok=True)
        with tarfile.open(fileobj=io.BytesIO(source_package(name, PACKAGES[name]))) as archive:
            for member in archive:
                if re.search(r"templates/[^/]+\.jinja$", member.name) and (file := archive.extractfile(member)):
                    (partial / Path(member.name).name).write_bytes(file.read())
        partial.rename(folder)
    return sorted(folder.iterdir())
