"""A run is a folder. The notebook, the server and the command line all read it, and none owns its processes."""
