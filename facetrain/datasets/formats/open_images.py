"""Open Images: its CSV files of boxes, and the text file for each image that the OIDv4 toolkit writes."""

from collections.abc import Iterator, Sequence
from operator import itemgetter

from facetrain.core.errors import FacetrainError
from facetrain.core.file_io import read_lines
from facetrain.core.parsing import iterate_csv_rows, parse_numbers
from facetrain.datasets.file_index import find_split_word, get_stem, normalize_name
from facetrain.datasets.formats.base import DirectoryDataset
from facetrain.datasets.formats.records import Record

BOX_COLUMNS = ("imageid", "labelname", "xmin", "ymin", "xmax", "ymax")
FACE_ID, FACE_NAME = "/m/0dzct", "Human face"


def is_open_images_header(cells: Sequence[str]) -> bool:
    return {cell.strip().lower() for cell in cells}.issuperset(BOX_COLUMNS)


class OpenImages(DirectoryDataset):
    """The CSV files list millions of images, of which those under the root are read. `IsGroupOf` boxes are ignored.

    `classes` defaults to "Human face" if there is such a box. A class is not labeled in every image that shows it,
    so an image without a box of a face class is excluded, and is not background.
    """

    format = "open_images"
    signatures = (
        (".csv", rb"\A\W*(?=.*\bImageID\b)(?=.*\bLabelName\b).*\bXMin\b"),
        (".txt", rb"\A\W*[a-z][^\n.]{0,60}([ \t]+-?\d+\.?[-\de]*){4}[ \t]*(\r|\n|\Z)"),
    )

    def read_records(self) -> Iterator[Record]:
        csv_names = self.file_index.list_by_suffix(".csv")
        class_names = self._read_class_names(csv_names)
        records = [record for name in csv_names for record in self._read_box_file(name, class_names)]
        csv_stems = {get_stem(record.image) for record in records}
        for name, images in self.file_index.pair_with_images(self.file_index.list_by_suffix(".txt")):
            if images and get_stem(name) not in csv_stems and (image := self.require_one_image(images, name)):
                records.append(self._read_toolkit_file(Record(image, name)))

        labels = {label for record in records for label in record.labels}
        if self.classes is None and FACE_NAME in labels:
            self.classes = [normalize_name(FACE_NAME)]
        face_labels = set(filter(self.is_face_class, labels)) or labels  # an unknown class is reported later
        for record in records:
            if not face_labels.isdisjoint(record.labels):
                yield record
            elif record.labels:
                self.reject_image(record.image, f"{self.root / record.image}: no box of a face class describes it")

    def _read_class_names(self, csv_names: list[str]) -> dict[str, str]:
        """Return the display names by class id, from files such as `class-descriptions-boxable.csv`."""
        paths = (self.root / name for name in csv_names if "class" in get_stem(name).lower())
        rows = (cells for path in paths for _, cells in iterate_csv_rows(path))
        return {cells[0]: cells[1].strip() for cells in rows if len(cells) == 2} | {FACE_ID: FACE_NAME}

    def _read_box_file(self, name: str, class_names: dict[str, str]) -> list[Record]:
        rows = iterate_csv_rows(self.root / name)
        header = [cell.strip().lower() for cell in next(rows, (0, []))[1]]
        if not is_open_images_header(header):
            return []
        id_index, label_index, *box_indices = map(header.index, BOX_COLUMNS)
        get_box, group_index = itemgetter(*box_indices), header.index("isgroupof") if "isgroupof" in header else None
        entries: dict[str, tuple[Record, int, int] | None] = {}  # the record, width and height by image id
        for line, cells in rows:
            if (image_id := cells[id_index] if id_index < len(cells) else "") not in entries:
                # The toolkit saves a copy of an image for each class.
                image = next(iter(self.file_index.find_images(image_id, name)), None)
                size = self.get_label_size(image) if image else None
                subset = find_split_word(get_stem(name))
                entries[image_id] = (Record(image, name, None, subset), *size) if image and size else None
            if (entry := entries[image_id]) is None:
                continue
            record, width, height = entry
            try:
                x1, y1, x2, y2 = [float(cell.replace(",", ".")) for cell in get_box(cells)]
                label, ignore = cells[label_index], group_index is not None and cells[group_index].strip() == "1"
            except (ValueError, IndexError):
                self.reject_object(record, line, "expected numbers in XMin, XMax, YMin and YMax")
                continue
            record.add_box(
                class_names.get(label, label), line, (x1 * width, y1 * height, x2 * width, y2 * height), ignore
            )
        return [entry[0] for entry in entries.values() if entry]

    def _read_toolkit_file(self, record: Record) -> Record:
        """A row is a class name and xyxy in pixels. A repeated download appends the same rows, which are skipped."""
        try:
            lines = {text: line for line, text in read_lines(self.file_index.prefetch_path(record.source))}
        except FacetrainError as error:
            self.reject_image(record.image, error)
            return record
        for text, line in lines.items():
            label, *values = text.rsplit(maxsplit=4)
            if len(box := parse_numbers(" ".join(values))) == 4 and label[0].isalpha():
                record.add_box(label.replace("_", " "), line, box)
            else:
                self.reject_object(record, line, f"expected a class name and four numbers, got {text[:60]!r}")
        return record
