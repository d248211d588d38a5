"""Runs in the process that tests/test_recipes.py starts, whose accel_train is an installed copy."""

import os

from support import cli

import accel_train


def location():
    return accel_train.__file__


def command(folder, *arguments, **settings):
    """Returns standard output and standard error."""
    os.chdir(folder)
    result = cli(*arguments, **settings)
    return result.stdout, result.stderr
