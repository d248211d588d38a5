"""Shows a run's progress, and sends it to trackers.

The registry of callbacks imports every module here, so each imports its slow libraries only when it uses them.
"""
