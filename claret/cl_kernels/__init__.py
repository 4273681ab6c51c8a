"""OpenCL C sources, and the Python that picks, fills in and sizes them. Nothing here touches a driver."""
