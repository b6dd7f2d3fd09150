"""Download, lookup and checksum verification of pretrained weight files."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from petreid.config.encoder_spec import WeightsFile
from petreid.errors import InputError
from petreid.hashing import compute_hash
from petreid.store.cache import Cache

HUB_PREFIX = "hf-hub:"

_LOGIN = "`hf auth login`"
_MAX_TIMEOUT_SECONDS = 2**31 // 1000
"""A larger `HF_HUB_ETAG_TIMEOUT` overflows when the hub's HTTP client opens a connection."""
_HUB_NAME_PATTERN = re.compile(r"(?P<prefix>hf[-_]hub:|https://huggingface\.co/)?(?P<name>\w[\w.-]*/[\w.-]+(@.+)?)/?")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".ckpt", ".tar")


class MissingHubFileError(InputError):
    """The repository exists, but does not contain the file."""


def parse_hub_name(value: str) -> str | None:
    """Return ``hf-hub:OWNER/NAME[@REVISION]`` if `value` names a Hugging Face repository that timm does not list.

    Without a prefix, `value` is a path if its first component exists or if it ends like a weights file.
    """
    if not (match := _HUB_NAME_PATTERN.fullmatch(value)):
        return None
    name = match["name"]
    is_path = not match["prefix"] and (Path(name.partition("/")[0]).exists() or name.endswith(_WEIGHT_SUFFIXES))
    is_timm_name = value.removeprefix(HUB_PREFIX).removeprefix("hf_hub:").startswith("timm/") and "@" not in name
    return None if is_path or is_timm_name else HUB_PREFIX + name


def list_weight_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if path.suffix in _WEIGHT_SUFFIXES and path.is_file())


def compute_file_sha256(path: Path, cache: Cache) -> str:
    """Return the file's SHA-256, which is cached until its size or timestamps change."""
    stat = path.stat()
    digest_path = cache.get_path(
        "digests", compute_hash(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    )
    if digest_path.exists() and len(digest := digest_path.read_bytes()) == 32 and any(digest):
        return digest.hex()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    cache.store_file(digest_path, digest)
    return digest.hex()


def fetch_hub_file(repository: str, name: str, revision: str | None = None) -> Path:
    """Return a Hugging Face file at commit `revision`, or else on the main branch. A cached file needs no network."""
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(repository, name, revision=revision), str):
        return Path(cached)
    origin = f"{repository} at revision {revision}" if revision else repository
    missing_file = MissingHubFileError(f"The Hugging Face repository {origin} has no file {name}.")
    if cached is not None and revision:  # The cache knows that the file is absent, and a commit never changes.
        raise missing_file
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except errors.RemoteEntryNotFoundError:
        raise missing_file from None
    except errors.GatedRepoError:
        advice = f"The repository is gated: accept its terms at https://huggingface.co/{repository}, and run {_LOGIN}."
    except errors.RepositoryNotFoundError:
        advice = f"There is no such public repository. Check its name or, if it is private, run {_LOGIN}."
    except errors.RevisionNotFoundError:
        advice = "The repository no longer has that revision. Copy the Hugging Face cache of a machine that has it."
    except Exception as error:  # Network errors come from whichever HTTP library it uses.
        advice = (
            f"The request failed with {type(error).__name__}. Run `petreid fetch` with the same settings where there "
            "is a network, or use local weights."
        )
    raise InputError(f"{name} of {origin} could not be downloaded from Hugging Face. {advice}")


def fetch_first_hub_file(repository: str, names: Sequence[str], revision: str | None = None) -> Path:
    """Return the first of the files `names` that `repository` has.

    At a given `revision`, a cached file is preferred, so that a downloaded snapshot works without a network.
    """
    from huggingface_hub import try_to_load_from_cache

    cached = [name for name in names if isinstance(try_to_load_from_cache(repository, name, revision=revision), str)]
    for name in cached if cached and revision else names:
        with suppress(MissingHubFileError):
            return fetch_hub_file(repository, name, revision)
    raise MissingHubFileError(f"The Hugging Face repository {repository} has no file {' or '.join(names)}.")


def get_hub_revision(path: Path) -> str:
    """Return the commit of a file from `fetch_hub_file`. It is the name of the file's snapshot directory."""
    return path.parent.name


def describe_weights(path: Path, repository: str | None, cache: Cache) -> WeightsFile:
    """Identify a local file or, with `repository`, a file from `fetch_hub_file`."""
    sha256 = compute_file_sha256(path, cache)
    if repository:
        return WeightsFile(path=path.name, sha256=sha256, repository=repository, revision=get_hub_revision(path))
    return WeightsFile(path=str(path), sha256=sha256)


def locate_weights(weights: WeightsFile, cache: Cache) -> Path:
    """Return the verified local path of `weights`, and download the file first if necessary."""
    path = Path(weights.path)
    if weights.repository:
        revision = weights.revision or _find_cached_revision(weights, weights.repository, cache)
        path = fetch_hub_file(weights.repository, path.name, revision)
    if not path.exists():
        raise InputError(f"The weights {path} are missing. Restore that file.")
    if compute_file_sha256(path, cache) != weights.sha256:
        raise InputError(
            f"The weights {path} have changed: their SHA-256 was {weights.sha256}. Restore the original file."
        )
    return path


def _find_cached_revision(weights: WeightsFile, repository: str, cache: Cache) -> str | None:
    """Return a cached commit whose file has the expected SHA-256, for weights stored without their revision."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    snapshots = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"), "snapshots")
    paths = (path for path in snapshots.glob(f"*/{Path(weights.path).name}") if path.is_file())
    return next((get_hub_revision(path) for path in paths if compute_file_sha256(path, cache) == weights.sha256), None)
