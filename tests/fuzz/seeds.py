"""Writes each fuzzer's first inputs into FOLDER/NAME: valid files, and ones that claim a huge size."""

import gzip
import hashlib
import io
import json
import struct
import sys
import tarfile
import zipfile
import zlib
from pathlib import Path

import nibabel
import numpy as np
import onnx
from PIL import Image

ROOT = Path(__file__).resolve().parents[2]
ONNX_CASES = Path("/usr/share/libonnx-testdata/data/node")

sys.path.append(str(ROOT / "tests/e2e"))
import graphs  # noqa: E402
import shard_files  # noqa: E402


def safetensors(dtype: str, shape: list[int], size: int) -> bytes:
    tensors = {"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}, "__metadata__": {"format": "pt"}}
    header = json.dumps(tensors).encode()
    return struct.pack("<Q", len(header)) + header + bytes(min(size, 64))


def npy(descr: str, shape: tuple[int, ...]) -> bytes:
    header = str({"descr": descr, "fortran_order": False, "shape": shape}).encode()
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + bytes(48)


def idx(side: int, zipped: bool) -> bytes:
    files = [struct.pack(">2I", 0x801, 2) + b"\0\1", struct.pack(">4I", 0x803, 2, side, side) + bytes(range(18))]
    labels, images = map(gzip.compress, files) if zipped else files
    return bytes([len(labels)]) + labels + images


def scans() -> list[bytes]:
    voxels = np.arange(24).reshape(2, 3, 4)
    affine = np.array([[0, -2, 0.1, 5], [1, 0, 0, 6], [0, 0.1, 3, 7], [0, 0, 0, 1]])
    without_sform = nibabel.Nifti1Image(voxels.astype(np.uint8), None)
    without_sform.set_qform(affine, code=1)
    images = [
        without_sform,
        nibabel.Nifti1Image(voxels.astype(">f4"), affine, nibabel.Nifti1Header(endianness=">")),
        nibabel.Nifti2Image(voxels.astype(np.float64).reshape(2, 3, 2, 2), affine),
    ]
    # libFuzzer would drop a plain file for its smaller gzipped form, so this one has a type of its own.
    zipped = gzip.compress(nibabel.Nifti1Image(voxels.astype(np.uint16), None).to_bytes(), mtime=0)
    return [*(image.to_bytes() for image in images), zipped]


def scans_with_text_headers() -> list[bytes]:
    nrrd = b"NRRD0004\ntype: short\nendian: big\n"
    placed = b"space: LPS\nspace directions: none (0,1,0) (-2,0,0) (0,0,3)\nspace origin: (1,2,3)\n"
    segment = b"Segment0_Name:=liver\nSegment0_LabelValue:=2\n"
    meta = b"ObjectType = Image\nNDims = 3\nDimSize = 2 3 2\nElementType = MET_SHORT\nElementSpacing = 1 2 3\n"
    turned = b"TransformMatrix = 0 1 0 -1 0 0 0 0 1\nOffset = 1 2 3\nElementNumberOfChannels = 2\n"
    voxels = bytes(range(48))
    return [
        nrrd
        + b"dimension: 4\nsizes: 2 2 3 2\nkinds: list domain domain domain\n"
        + placed
        + b"encoding: raw\n\n"
        + voxels,
        nrrd
        + b"dimension: 3\nsizes: 2 3 4\nspacings: 1 2 3\nencoding: gzip\n"
        + segment
        + b"\n"
        + gzip.compress(voxels, mtime=0),
        nrrd + b"dimension: 2\nsizes: 2 3\nencoding: raw\nbyte skip: -1\ndata file: scan\n",
        meta + turned + b"ElementByteOrderMSB = True\nElementDataFile = LOCAL\n" + voxels,
        meta + b"CompressedData = True\nElementDataFile = LOCAL\n" + zlib.compress(voxels),
        meta + b"HeaderSize = -1\nElementDataFile = scan\n",
    ]


def tiled_tiff() -> bytes:
    """Pillow writes no tiles. This has one grey tile of 16 x 16 pixels."""
    tags = {256: 9, 257: 7, 258: 8, 259: 1, 262: 1, 277: 1, 284: 1, 322: 16, 323: 16, 324: 8, 325: 256}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 264) + bytes(range(256)) + struct.pack("<H", len(tags)) + entries + bytes(4)


def photos() -> list[bytes]:
    photo = Image.fromarray(np.arange(6 * 5 * 4, dtype=np.uint8).reshape(6, 5, 4))
    exif = Image.Exif()
    exif[0x112] = 6
    files = [tiled_tiff()]
    for kind, modes, options in (
        ("BMP", "1 P RGB RGBA", {}),
        ("GIF", "L", {"transparency": 1}),
        ("TIFF", "1 P LA I;16 RGB RGBA CMYK YCbCr", {}),
        ("TIFF", "RGB", {"compression": "tiff_lzw", "strip_size": 32, "save_all": True, "append_images": [photo]}),
        ("PNG", "P LA I;16 RGB", {"exif": exif}),
        ("JPEG", "L RGB CMYK", {"exif": exif}),
        ("JPEG", "RGB", {"progressive": True}),
        ("WEBP", "RGB RGBA", {"exif": exif}),
    ):
        for mode in modes.split():
            photo.convert("L" if mode == "I;16" else "RGBA").convert(mode).save(file := io.BytesIO(), kind, **options)
            files.append(file.getvalue())
    return files


def onnx_case(folder: Path) -> onnx.ModelProto:
    """One of ONNX's own tests of an operator, with all but its first input built in."""
    model = onnx.load(folder / "model.onnx")
    for index, port in list(enumerate(model.graph.input))[1:]:
        if port.type.HasField("tensor_type"):
            model.graph.initializer.append(onnx.load_tensor(folder / f"test_data_set_0/input_{index}.pb"))
            model.graph.initializer[-1].name = port.name
    del model.graph.input[1:]
    for opset in model.opset_import:
        opset.version = max(opset.version, 13)
    return model


def onnx_files() -> list[bytes]:
    models = [graphs.classifier(), graphs.perceptron(), graphs.segmenter()]
    models.append(graphs.classifier())
    models[-1].producer_name = "pytorch"
    models += [onnx_case(path.parent) for path in sorted(ONNX_CASES.glob("*/model.onnx"))]
    return [model.SerializeToString() for model in models if model.ByteSize() < 2048]


def form(*dispositions: str) -> bytes:
    parts = [f"--cut\r\nContent-Disposition: form-data; {text}\r\nX: y\r\n\r\n--cu\r\n-\r\n" for text in dispositions]
    return f'multipart/form-data; boundary="cut"\n{"".join(parts)}--cut--\r\n'.encode()


def listings() -> list[bytes]:
    keys = ["a/", "a/b+c%2B%C3%A9.jpg", "a//d", "a/e", "a/..", "b/f"]
    objects = "".join(
        f"<Contents><Key>{key}</Key><ETag>&quot;{size:032x}&quot;</ETag><Size>{size}</Size></Contents>"
        for size, key in enumerate(keys)
    )
    rest = "<IsTruncated>true</IsTruncated><NextContinuationToken>+/=</NextContinuationToken>"
    folders = "<CommonPrefixes><Prefix>a/e/</Prefix></CommonPrefixes><EncodingType>url</EncodingType>"
    item = {"size": "3", "generation": 17, "md5Hash": "ndTkYSaMgDT1yFZOFVxnpg==", "crc32c": "qTxfkw=="}
    page = {"items": [{"name": key} | item for key in keys], "prefixes": ["a/e/", "a//"], "nextPageToken": "x"}
    texts = [
        f"<ListBucketResult>{rest}{objects}{folders}</ListBucketResult>",
        "<Error><Code>SlowDown</Code><Message>Wait</Message></Error>",
        *map(json.dumps, [page, {"name": "a/b", "contentEncoding": "gzip"} | item, {"error": {"code": 401}}]),
        "bytes 0-0/12",
    ]
    return [text.encode() for text in texts]


def tables() -> list[bytes]:
    """The first byte chooses the task, the separator of labels and the group column."""
    texts = [
        (0, 'Pets,\r\n\r\nimage,label\r\na.gif,cat\r\n"b.gif"," Dog"\r\nphotos\\c,dog\r\n'),
        (0, "sep=;\nid;x;y\n;mm;mm\na;1,5;1.234,5\nb;\u22122;1e3\nTotal;3;4\n"),
        (0, "file\tp\tq\ra.gif\tTRUE\t0\rb.gif\tFALSE\t1.0\r"),
        (1, "image,digit\na,10\nb,2.0\n./a.gif,10\n"),
        (2, "image,tag\na.gif,x\nb.gif,x\na.gif,y\n"),
        (12, "image,tags,patient\na.gif,x|y,1\nb.gif,,2\n"),
    ]
    return [bytes([mode]) + text.encode(encoding) for mode, text in texts for encoding in ("utf-8-sig", "utf-16")]


def box_files() -> dict[str, list[bytes]]:
    images = [{"id": 1, "file_name": "C:\\a.gif", "width": 128, "height": 64}, {"id": "b", "file_name": "images/b.gif"}]
    boxes = [
        {"image_id": 1, "category_id": 3, "bbox": [70, 2.5, 50, 9], "segmentation": [[1, 2]], "iscrowd": 0},
        {"image_id": "b", "category_id": 3, "bbox": [-2, 9, 20, 9], "attributes": {"rotation": 30}},
    ]
    coco = json.dumps({"annotations": boxes, "images": images, "categories": [{"id": 3, "name": "cat"}]})
    rows = "\f0 .5 .5 .2 .2\r\n1 0,5 0,5 1 1 0,9\n0 .1 .1 .9 .2 .5 1.01\n1 .5 .5 .1 .1 .3 .3 2\n"
    descriptions = [
        "train: ../images\nnames: [a, b]",
        "path: /x\ntrain: [images]\nval: list.txt\nnames:\n 0: &a a\n 1: *a",
    ]
    voc = (
        "<annotation><filename>a.gif</filename><size><width>64</width><height>0</height></size><object><name>a</name>"
        "<difficult>0</difficult><bndbox><xmin>1</xmin><ymin>2</ymin><xmax>66</xmax><ymax>9.5</ymax></bndbox></object>"
        "</annotation>"
    )
    return {
        "coco": [coco.encode(encoding) for encoding in ("utf-8", "utf-16")],
        "yolo": [(description + rows).encode() for description in descriptions],
        "voc": [(voc + names).encode() for names in ("", "\fimages/b.gif 1\r\nc\n")],
    }


def shards() -> list[bytes]:
    """shards_fuzzer.cpp says what the first byte and the form feeds mean."""
    photo = shard_files.photo(0, 0, side=1)
    pairs: list[list[tuple[str, object]]] = [
        [("./a.b/0.png", photo), ("./a.b/0.cls", 1)],
        [("x.1.json", {"label": [2], "label_name": "b", "o": {"n": None}}), ("x.1.png", photo)],
        [("n" * 101 + ".png", photo), ("n" * 101 + ".cls.txt", "cat")],
    ]
    tars = [shard_files.tar_bytes(members) for members in pairs] + [shard_files.tar_bytes(pairs[2], tarfile.GNU_FORMAT)]
    tars = [tar[: (len(tar.rstrip(b"\0")) + 511) // 512 * 512] for tar in tars]
    features: list[dict[str, object]] = [
        {"image/encoded": photo, "image/class/label": 1, "image/class/synset": "n1", "box": [0.5, 1.0]},
        {"photo": photo, "label": 2.0, "ids": [1, -1]},
    ]
    tfds = shard_files.tfds_files({"train": [{"label": 0}]}, {"label": ["a", "b"]}, "a", 1)
    info = {"splits": {"train": {"filenames": ["a-0.tar"], "shard_lengths": [1], "alt_label": "cls"}}}
    texts = ["*\f" + tfds["dataset_info.json"].decode(), "a-train*\f\f" + tfds["features.json"].decode() + "\fa\nb\n"]
    texts += ["a-{0..1}.tar\f" + json.dumps(info) + "\f\f1 b\r\n0:a", "{a,b}-[0-9]?tar"]
    return (
        [b"\0" + shard for shard in (tars[0] + bytes(512), b"".join(map(shard_files.record, features[:1] * 2)))]
        + [b"\1" + tar for tar in tars]
        + [b"\2" + shard_files.example(one) for one in features]
        + [b"\3" + text.encode() for text in texts]
        + [b"\4" + bytes([1]) + bytes(7) + b"\3\0\0\0cls" + bytes(28)]
    )


def archives() -> list[bytes]:
    files = {"./set/cat/1.jpg": b"cat" * 30, "set/dog/é.jpg": b"dog", "set\\b.txt": b"", "__MACOSX/._set": b"x"}
    found = []
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as zipped:
            for name, contents in files.items():
                zipped.writestr(zipfile.ZipInfo(name), contents, method)
        found.append(buffer.getvalue())
    for form in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=form) as tar:
            for name, contents in files.items():
                (header := tarfile.TarInfo(name)).size = len(contents)
                tar.addfile(header, io.BytesIO(contents))
        found.append(buffer.getvalue()[: tar.offset])
    return [*found, gzip.compress(found[-1], mtime=0)]


def upload_files() -> dict[str, list[bytes]]:
    entries = [("a", b"1"), ("a.b/c d", b"22"), ("b/c/", b""), ("b/d", b"")]
    lines = [f"{hashlib.sha256(contents).hexdigest()} {len(contents)} {path}\0" for path, contents in entries]
    return {
        "archive": archives(),
        "upload_listing": ["".join(lines).encode(), lines[0].encode()],
        "references": [
            b'file,kind\r\n1.jpg,cat\r\n".2.jpg",dog\r\n.env,dog',
            "id;kind\n1;cat\n".encode("utf-16"),
            b'{"images": [{"id": 1, "file_name": "1.jpg"}, {"id": 2, "file_name": ".env"}]}',
            b"path: .\ntrain: [images, ..]\nval: .env\nnames: {0: cat}",
            b"\n\x08location\x12\x07weights\n\x08location\x12\x04.env",
        ],
    }


def seeds() -> dict[str, list[bytes]]:
    jobs = [path.read_bytes() for path in ROOT.glob("examples/*.json")]
    settings = [b"", b"\foptimizer.lr=0.1", b"\fphases.0.size=64", b"\flabels.team=a", b"\fdata.mean=[1]"]
    empty_weights = {"name": "model.safetensors", "bytes": "0", "xxh3": "2d06800538d394c2"}
    timm = {"architecture": "deit_tiny_patch16_224", "model_args": {"global_pool": "avg"}, "label_names": ["a", "b"]}
    trained = {"input_size": [3, 8, 8], "mean": [0.5], "std": [0.5], "interpolation": "bicubic", "crop_pct": 0.9}
    return {
        "safetensors": [safetensors(dtype, [2, 2], size) for dtype, size in (("F32", 16), ("BF16", 8), ("I64", 32))]
        + [safetensors("F32", [2**20, 2**20], 2**42)],
        "npy": [npy("<f4", (2, 3)), npy(">i8", (6,)), npy("|b1", (1, 2, 3, 4)), npy("<f2", (2**30, 2**30))],
        "idx": [idx(side, zipped) for side in (3, 2**15) for zipped in (False, True)],
        "manifest": [path.read_bytes() for path in ROOT.glob("tests/stored/**/manifest.json")]
        + [
            json.dumps({"spec": json.loads(job), "cursor": {"step": 1}, "files": [empty_weights]}).encode()
            for job in jobs
        ],
        "job_file": [job + setting for job in jobs for setting in settings],
        "scan": scans() + scans_with_text_headers(),
        "dataset_json": [
            b'{"labels": {"0": "none", "1": "liver"}}',
            b'{"labels": {"liver": 1, "both": [1, 2]}}',
            b'{"labels": {"liver": "1"}, "channel_names": {"0": "CT"}, "file_ending": ".nii"}',
        ],
        "image": photos(),
        "onnx": onnx_files(),
        "listing": listings(),
        "multipart": [form('name="a"; filename="b\\"\\c.jpg"', "name=d"), form('filename=""')],
        "validation_list": [b"\xef\xbb\xbf./cat/1.jpg\r\n\r\n  dog/\xe9 2.jpg \n", b"case_1", b"a\0b\0"],
        "table": tables(),
        **box_files(),
        "shards": shards(),
        **upload_files(),
        "hub_config": [json.dumps(timm | {"pretrained_cfg": trained}).encode(), json.dumps(timm | trained).encode()],
    }


if __name__ == "__main__":
    for name, inputs in seeds().items():
        folder = Path(sys.argv[1], name)
        folder.mkdir(parents=True, exist_ok=True)
        for index, contents in enumerate(inputs):
            (folder / f"seed-{index}").write_bytes(contents)
