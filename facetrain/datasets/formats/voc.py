"""Pascal VOC: an XML file for each image, as LabelImg, CVAT and Roboflow write it."""

from facetrain.core.parsing import Element, read_xml
from facetrain.datasets.formats.base import PerImageDataset
from facetrain.datasets.formats.records import Record, parse_size

CORNERS = ("xmin", "ymin", "xmax", "ymax")


class Voc(PerImageDataset):
    """Coordinates are not shifted: the original benchmark counts from 1, and most tools from 0."""

    format, suffix = "voc", ".xml"
    signatures = ((".xml", rb"<annotation[\s>]"),)

    def read_record(self, name: str, images: list[str]) -> Record | None:
        root = read_xml(self.file_index.prefetch_path(name))
        if root.tag != "annotation":
            return None
        stated_name = "" if len(images) == 1 else root.findtext("filename", "")
        if not (image := self.select_paired_image(images, name, stated_name)):
            return None
        record = Record(image, name)
        for element in root:
            if (tag := element.tag) == "object":
                self._add_object(element, record)
            elif tag == "size":
                values = {child.tag: child.text for child in element}
                record.size = parse_size(values.get("width"), values.get("height"))
        return record

    def _add_object(self, element: Element, record: Record) -> None:
        label, ignore, corners, line = "", False, {}, element.sourceline
        for child in element:
            if (tag := child.tag) == "name":
                label = (child.text or "").strip()
            elif tag == "difficult":
                ignore = (child.text or "").strip().lower() in ("1", "true")
            elif tag == "bndbox":
                corners, line = {corner.tag: corner.text for corner in child}, child.sourceline
        try:
            box = float(corners["xmin"]), float(corners["ymin"]), float(corners["xmax"]), float(corners["ymax"])
        except (KeyError, TypeError, ValueError):
            self.reject_object(record, line, f"an object needs a bndbox with numbers in {', '.join(CORNERS)}")
        else:
            record.add_box(label, line, box, ignore)
