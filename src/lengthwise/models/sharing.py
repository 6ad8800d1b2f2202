"""What a saved folder needs besides its config and weights, and its way to the Hub."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import RemoteEntryNotFoundError

from lengthwise.errors import UserError
from lengthwise.files import read_json
from lengthwise.models import card

STUB = "modeling_lengthwise"
OWN_FILES = ("config.json", "generation_config.json", "model*.safetensors*", f"{STUB}.py")
AUTO_MAP = {
    "AutoConfig": f"{STUB}.LengthwiseConfig",
    "AutoModel": f"{STUB}.LengthwiseModel",
    "AutoModelForCausalLM": f"{STUB}.LengthwiseForCausalLM",
}
STUB_TEXT = '''"""Lets transformers open this folder with trust_remote_code=True."""

try:
    from lengthwise.models import LengthwiseConfig, LengthwiseForCausalLM, LengthwiseModel
except ModuleNotFoundError as error:
    if error.name != "lengthwise":
        raise
    raise ImportError(
        "This model needs the package Lengthwise. Run `pip install .` in a copy of its repository."
    ) from None
'''


def write_stub(folder: Path) -> None:
    (folder / f"{STUB}.py").write_text(STUB_TEXT, encoding="utf-8")


def identity(folder: Path) -> dict[str, Any] | None:
    """What tells one saved model from another. Its config contains the digest of its weights."""
    try:
        config = read_json(folder / "config.json")
    except (OSError, UserError):
        return None
    config.pop("transformers_version", None)
    return config if config.get("weights_version") else None


def upload(
    folder: Path,
    repo_id: str,
    *,
    tags: list[str],
    private: bool | None = None,
    token: bool | str | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    commit_message: str | None = None,
    commit_description: str | None = None,
) -> str:
    """Commit a saved model's own files, and no others that its folder contains."""
    api = HfApi(token=token)
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if revision is not None and not (create_pr or revision.startswith("refs/pr")):
        api.create_branch(repo_id, branch=revision, exist_ok=True)
    text = card.read(folder) or ""
    with suppress(RemoteEntryNotFoundError):
        published = Path(api.hf_hub_download(repo_id, card.NAME, revision=revision))
        if not card.is_generated(theirs := published.read_text("utf-8")):
            text = theirs
    files = sorted(file for pattern in OWN_FILES for file in folder.glob(pattern))
    additions = [CommitOperationAdd(file.name, file) for file in files]
    additions.append(CommitOperationAdd(card.NAME, card.tagged(text, tags).encode()))
    return api.create_commit(
        repo_id,
        additions,
        commit_message=commit_message or "Upload model",
        commit_description=commit_description,
        revision=revision,
        create_pr=create_pr,
    )
