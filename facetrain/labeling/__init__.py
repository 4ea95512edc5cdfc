"""Labels that a detector produces."""

from facetrain.core.exports import export_lazily

__getattr__ = export_lazily(__name__, {"label_images": "auto_label"})
