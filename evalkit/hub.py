"""Files from the Hugging Face Hub or its local cache. Caching and retries are huggingface_hub's."""

from pathlib import Path

lazy from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

from evalkit.errors import first_line

_TIMEOUT_SECONDS = 5


class HubError(Exception):
    """The Hub did not give a file. `absent`: the file or its repository does not exist. `lacks_file`: just the file."""

    def __init__(self, reason: str, absent: bool = False, lacks_file: bool = False) -> None:
        super().__init__(reason)
        self.absent, self.lacks_file = absent, lacks_file


def fetch(repo: str, filename: str, revision: str | None = None, repo_type: str = "model") -> Path:
    """The file's place in the cache, under `snapshots/<commit>/`."""
    try:
        return Path(hf_hub_download(repo, filename, revision=revision, repo_type=repo_type))
    except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
        raise _explained(error, filename, revision) from error


def look_up(repo: str, filename: str, revision: str | None) -> HubError | None:
    """Why the Hub would not give a model's file; None if it would. It is asked once, and nothing is fetched."""
    try:
        get_hf_file_metadata(hf_hub_url(repo, filename, revision=revision), timeout=_TIMEOUT_SECONDS)
    except Exception as error:
        return _explained(error, filename, revision)
    return None


def _explained(error: Exception, filename: str, revision: str | None) -> HubError:
    if isinstance(error, errors.GatedRepoError):
        return HubError("it is gated: accept its terms on the Hub, then run `hf auth login`")
    if isinstance(error, errors.RevisionNotFoundError):
        return HubError(f"it has no revision {revision!r}")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return HubError(f"it has no {filename}", absent=True, lacks_file=True)
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return HubError("the Hub has no public repository of that name", absent=True)
    return HubError(f"the Hub did not serve it ({first_line(error.__cause__ or error)}) and it is not cached")
