"""From a traced graph to a schedule of launches. `pipeline.py` lists the passes in order."""
