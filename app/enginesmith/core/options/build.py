"""A deprecated path. Import from `enginesmith.options`."""

from enginesmith.options.build import BuildOptions as BuildOptions
from enginesmith.options.parsing import parse_options as parse_options
