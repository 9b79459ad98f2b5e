"""Downloading a public data set's files through tensorflow-datasets."""

from pathlib import Path

from ci_measures.system.optional import require


def fetch(name: str, data_dir: str | None) -> list[Path]:
    """Return the files of the data set `name`, in the order of their names, with their checksums verified.

    Copies in `<data_dir>/downloads/manual` are used instead of the network. The builder itself is not run,
    since preparing a data set would import TensorFlow.
    """
    tfds = require("tensorflow_datasets", extra="dsprites")
    url_infos = tfds.builder_cls(name).url_infos
    downloads = Path(data_dir or tfds.core.constants.DATA_DIR).expanduser() / "downloads"
    files = ", ".join(info.filename for info in url_infos.values())
    manager = tfds.download.DownloadManager(
        download_dir=downloads,
        manual_dir=downloads / "manual",
        manual_dir_instructions=f"Put {files} here.",
        url_infos=url_infos,
        dataset_name=name,
    )
    try:
        return [Path(manager.download(url)) for url in sorted(url_infos, key=lambda url: url_infos[url].filename)]
    except tfds.download.download_manager.NonMatchingChecksumError as error:
        raise ValueError(f"a file of {name} in {downloads} has the wrong checksum; fetch it again") from error
    except (OSError, tfds.download.DownloadError) as error:
        raise OSError(f"could not download {name}; put {files} in {downloads / 'manual'}") from error
