"""A real Jupyter kernel, driven as a notebook drives it."""

import contextlib

import nbclient
import nbformat

from support import environment


@contextlib.contextmanager
def kernel_in(folder):
    client = nbclient.NotebookClient(nbformat.v4.new_notebook(), timeout=600, allow_errors=True)
    private = {name: str(folder / ".jupyter") for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR")}
    with client.setup_kernel(cwd=str(folder), env=environment(**private)):
        yield client


def execute(client, source, raises=None):
    """The cell's outputs, as the notebook shows them when it has ended."""
    client.nb.cells.append(cell := nbformat.v4.new_code_cell(source))
    client.execute_cell(cell, len(client.nb.cells) - 1)
    errors = [it for it in cell.outputs if it.output_type == "error"]
    assert [it.ename for it in errors] == [raises] * bool(raises), "\n".join(errors[0].traceback) if errors else source
    return cell.outputs


def shown(outputs, kind):
    return [it.data[kind] for it in outputs if kind in it.get("data", {})]
