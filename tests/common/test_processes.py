"""Worker processes."""

import subprocess
import sys


def test_a_worker_runs_a_function_of_a_script_without_running_the_script(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os\n"
        "from workbench.common.processes import create_executor\n"
        "print('script')\n"
        "with create_executor(thread_count=3) as executor:\n"
        "    print(executor.submit(lambda: os.environ['OMP_NUM_THREADS']).result())\n"
    )
    output = subprocess.check_output([sys.executable, script], text=True, timeout=300)
    assert output.split() == ["script", "3"]
