"""Files from the Hugging Face Hub or its local cache, failing within seconds when there are neither."""

from pathlib import Path

from evalkit.errors import first_line

_PATIENCE_SECONDS = 5


class HubError(Exception):
    """The Hub did not give a file. `absent`: it has no such thing. `lacks_file`: it does have the repository."""

    def __init__(self, reason: str, absent: bool = False, lacks_file: bool = False) -> None:
        super().__init__(reason)
        self.absent, self.lacks_file = absent, lacks_file


def fetch(repo: str, filename: str, revision: str | None = None, repo_type: str = "model") -> Path:
    """The file's place in the cache, under `snapshots/<commit>/`."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    def download(offline: bool) -> Path:
        return Path(hf_hub_download(repo, filename, revision=revision, repo_type=repo_type, local_files_only=offline))

    def cached() -> Path | None:
        try:
            return download(offline=True)
        except errors.LocalEntryNotFoundError:
            return None

    try:
        if revision and constants.REGEX_COMMIT_OID.fullmatch(revision) and (path := cached()):
            return path
        # One short request first: a download retries for minutes before it reports a dead network.
        url = hf_hub_url(repo, filename, revision=revision, repo_type=repo_type)
        get_hf_file_metadata(url, timeout=_PATIENCE_SECONDS)
        return download(offline=False)
    except errors.GatedRepoError as error:
        raise HubError("it is gated: accept its terms on the Hub, then run `hf auth login`") from error
    except errors.RevisionNotFoundError as error:
        raise HubError(f"it has no revision {revision!r}") from error
    except errors.RemoteEntryNotFoundError as error:
        raise HubError(f"it has no {filename}", absent=True, lacks_file=True) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise HubError("the Hub has no public repository of that name", absent=True) from error
    except Exception as error:  # The HTTP client's errors share no base class with the Hub's.
        if path := cached():
            return path
        raise HubError(f"the Hub did not serve it ({first_line(error)}) and it is not cached") from error
