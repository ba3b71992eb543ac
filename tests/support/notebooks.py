"""Execution of a notebook in this process, without the start-up time of a kernel."""

import ast

import nbformat
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display
from IPython.utils.capture import capture_output


def execute_notebook(path, **parameters):
    """Run the cells with `parameters`, and return the notebook with what each cell displays."""
    InteractiveShell.instance()  # `display` needs one
    notebook = nbformat.read(path, 4)
    namespace = {"__name__": "__main__"}
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        with capture_output(stdout=False, stderr=False) as captured:
            _execute_cell(cell.source, namespace)
        cell.outputs = [
            nbformat.v4.new_output("display_data", output.data) for output in captured.outputs
        ]
        if "parameters" in cell.metadata.get("tags", []):
            namespace |= parameters
    return notebook


def _execute_cell(source, namespace):
    module = ast.parse(source)
    last = module.body.pop() if module.body and isinstance(module.body[-1], ast.Expr) else None
    exec(compile(module, "<cell>", "exec"), namespace)
    if last and (value := eval(ast.unparse(last), namespace)) is not None:
        display(value)
