"""Finds the files of a published model, for resnet.py and gpt.py."""

from pathlib import Path


def folder_of(model: str, *files: str) -> Path:
    """`model` if it is a folder. Otherwise it is a name on Hugging Face, whose files are fetched once."""
    folder = Path(model).expanduser()
    if folder.is_file() or (not folder.exists() and model.startswith((".", "/", "~"))):
        raise OSError(f"expected a folder that holds {', '.join(files)}, but {model!r} is not a folder")
    if not folder.is_dir():
        import huggingface_hub

        try:
            folder = Path(huggingface_hub.snapshot_download(model, allow_patterns=list(files)))
        except Exception as error:  # its own, and those of whichever HTTP library it uses
            reason = str(error).strip().partition("\n")[0]
            raise OSError(
                f"{model!r} is not a folder, and cannot be had from Hugging Face: {reason}"
            ) from None
    if missing := [name for name in files if not (folder / name).is_file()]:
        raise OSError(f"{model!r} has no {' and no '.join(missing)}")
    return folder
