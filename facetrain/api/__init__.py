"""The functions behind the commands. `facetrain` imports each on first use."""

from facetrain.core.errors import require_full_install

require_full_install("evaluating, comparing or exporting a model")
