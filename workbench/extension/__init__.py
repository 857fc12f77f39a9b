"""The server side of the JupyterLab extension in extensions/. None of it needs a kernel."""
