"""The shipped recipes. setup.py puts them into the wheel as detbench.configs."""
