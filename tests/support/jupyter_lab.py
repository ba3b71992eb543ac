"""A real JupyterLab on loopback, and a notebook in it."""

import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat

BROWSER_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
TIMEOUT_SECONDS = 120  # generous, for a machine under load
LAB_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


@contextmanager
def serve_jupyterlab(root):
    """Serve `root`/notebooks, and yield a function that maps a notebook's name to its URL."""
    (root / "notebooks").mkdir(parents=True, exist_ok=True)
    settings = {f"@jupyterlab/{name}": values for name, values in LAB_SETTINGS.items()}
    settings["@jupyter-widgets/jupyterlab-manager/plugin"] = {"saveState": True}
    for name, values in settings.items():
        file = root / "settings" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    directories = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    token = secrets.token_hex()
    environment = os.environ | {
        name: str(root / directory) for name, directory in directories.items()
    }
    environment |= {"JUPYTER_TOKEN": token, "OMP_NUM_THREADS": "1"}
    command = [
        *(
            sys.executable,
            "-m",
            "jupyterlab",
            "--no-browser",
            "--allow-root",
            "--expose-app-in-browser",
        ),
        "--ServerApp.ip=127.0.0.1",
        "--ServerApp.port=0",
        f"--ServerApp.root_dir={root / 'notebooks'}",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    with (root / "server.log").open("w") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        port = _wait_for_port(root, server)
        yield lambda name: f"http://127.0.0.1:{port}/lab/tree/{name}?token={token}&reset"
    finally:
        server.terminate()  # it stops its kernels
        try:
            server.wait(30)
        except subprocess.TimeoutExpired:
            server.kill()


def _wait_for_port(root, server):
    info, deadline = (
        root / "runtime" / f"jpserver-{server.pid}.json",
        time.monotonic() + TIMEOUT_SECONDS,
    )
    while not (info.exists() and info.read_text().endswith("}")):
        assert server.poll() is None, (root / "server.log").read_text()
        assert time.monotonic() < deadline, "JupyterLab did not start"
        time.sleep(0.2)
    return json.loads(info.read_text())["port"]


def write_notebook(path, *cells):
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    cells = [nbformat.v4.new_code_cell(cell) for cell in cells]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)


def execute_lab_command(page, name, **arguments):
    """Execute a JupyterLab command."""
    script = "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }"
    page.evaluate(script, [name, arguments])


def run_notebook(page, url):
    page.set_default_timeout(1000 * TIMEOUT_SECONDS)
    page.goto(url)
    kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
    page.wait_for_function(f"{kernel}?.connectionStatus === 'connected'")
    page.evaluate(f"async () => {{ await {kernel}.info }}")
    execute_lab_command(page, "notebook:run-all-cells")
