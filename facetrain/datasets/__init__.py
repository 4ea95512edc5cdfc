"""Readers and writers of label formats, and the public data sets."""

from facetrain.core.exports import export_lazily

__getattr__ = export_lazily(
    __name__,
    {
        "Coco": "formats.coco",
        "Csv": "formats.csv_boxes",
        "Cvat": "formats.cvat",
        "LabelMe": "formats.labelme",
        "LabelStudio": "formats.label_studio",
        "OpenImages": "formats.open_images",
        "RetinaFace": "formats.retinaface",
        "WiderWithLandmarks": "formats.retinaface",
        "Voc": "formats.voc",
        "Yolo": "formats.yolo",
        "Demo": "public.demo",
        "FaceCrops": "public.face_crops",
    },
)
