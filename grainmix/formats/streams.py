"""Moved to `textfile`."""

from grainmix.formats.textfile import json_values as json_values
from grainmix.formats.textfile import texts as texts
