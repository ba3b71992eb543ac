"""`workbench lab`: copying the notebooks, and the JupyterLab server."""

import json
import os
import subprocess
import sys
import time
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest

from workbench.app.lab import copy_notebooks
from workbench.app.notebooks import list_shipped_notebooks


def test_copying_the_notebooks_keeps_the_users_edits(tmp_path):
    shipped = list_shipped_notebooks()
    directory = tmp_path / "new" / "directory"
    assert copy_notebooks(directory) == f"Copied {len(shipped)} notebooks to {directory}."
    assert copy_notebooks(directory) == f"The notebooks are in {directory}."
    edited, deleted = (directory / shipped[name].name for name in ("data", "effects"))
    edited.write_text("edited")
    deleted.unlink()
    assert copy_notebooks(directory).startswith(
        f"Copied 1 notebook to {directory}. Kept your {edited.name}."
    )
    assert edited.read_text() == "edited"
    assert deleted.read_bytes() == shipped["effects"].read_bytes()


def test_lab_rejects_a_file_as_its_directory(cli, tmp_path):
    (tmp_path / "custom.ipynb").write_text("edited")
    assert "is a file" in cli("lab", tmp_path / "custom.ipynb", fails=True)


@pytest.fixture
def server_info(tmp_path):
    """`workbench lab`, for a user whose "python3" kernel is another environment's."""
    other_kernel = tmp_path / "other" / "kernels" / "python3" / "kernel.json"
    other_kernel.parent.mkdir(parents=True)
    other_kernel.write_text(
        json.dumps({"argv": ["elsewhere"], "display_name": "", "language": "python"})
    )
    directories = {
        "JUPYTER_PATH": "other",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTER_CONFIG_DIR": "c",
    }
    environment = os.environ | {name: str(tmp_path / path) for name, path in directories.items()}
    options = "--no-browser", "--allow-root", "--port", "0", "--LabApp.extension_manager=readonly"
    command = sys.executable, "-m", "workbench", "lab", *options
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as server:
        try:
            info_path = tmp_path / "runtime" / f"jpserver-{server.pid}.json"
            for _ in range(600):
                if server.poll() is not None or (
                    info_path.exists() and info_path.read_text()[-1:] == "}"
                ):
                    break
                time.sleep(0.2)
            yield json.loads(info_path.read_text())
        finally:
            server.terminate()


def test_lab_serves_the_copies_with_this_kernel_on_loopback_behind_a_token(server_info):
    def fetch_json(page, token=server_info["token"]):
        with build_opener(ProxyHandler({})).open(
            f"{server_info['url']}{page}?token={token}"
        ) as response:
            return json.load(response)

    assert server_info["hostname"] == "localhost"
    with pytest.raises(HTTPError, match="403"):
        fetch_json("api/contents", token="")
    listed = {file["name"] for file in fetch_json("api/contents")["content"]}
    assert listed == {path.name for path in list_shipped_notebooks().values()}
    python = fetch_json("api/kernelspecs")["kernelspecs"]["python3"]["spec"]["argv"][0]
    assert python == "python" or python.startswith(
        sys.prefix
    )  # Jupyter reads "python" as sys.executable
