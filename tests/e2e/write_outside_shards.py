"""Usage: write_outside_shards.py PHOTOS OUT

Writes the class folders in PHOTOS/train, PHOTOS/validation and PHOTOS/test as shards, with the webdataset package, with
TensorFlow's writer and with TFDS. Run it in a Python that has scripts/requirements/shards.txt.
"""

import sys
from pathlib import Path

import tensorflow as tf
import tensorflow_datasets as tfds
import webdataset

SPLITS = ("train", "validation", "test")
SHARDS = 3
PHOTOS, OUT = map(Path, sys.argv[1:])
CLASSES = sorted(folder.name for folder in (PHOTOS / "train").iterdir())


def samples(split):
    return [(path, CLASSES.index(path.parent.name)) for path in sorted((PHOTOS / split).glob("*/*"))]


def write_webdataset(folder):
    folder.mkdir(parents=True)
    (folder / "classnames.txt").write_text("\n".join(CLASSES))
    for split in SPLITS:
        with webdataset.ShardWriter(f"{folder}/photos-{split}-%04d.tar", maxcount=10, verbose=0) as shards:
            for path, label in samples(split):
                # Too long for a plain header, and not ASCII.
                key = f"{'été.' * 30}/{path.parent.name}/{path.stem}"
                shards.write({"__key__": key, path.suffix[1:]: path.read_bytes(), "cls": label, "json": {"width": 1}})


def write_as_the_imagenet_tools(folder, compression=""):
    def text(value):
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=[value]))

    folder.mkdir(parents=True)
    for split in SPLITS:
        for shard in range(SHARDS):
            with tf.io.TFRecordWriter(f"{folder}/{split}-{shard:05}-of-{SHARDS:05}", compression) as records:
                for path, label in samples(split)[shard::SHARDS]:
                    features = {
                        "image/encoded": text(path.read_bytes()),
                        "image/class/label": tf.train.Feature(int64_list=tf.train.Int64List(value=[label + 1])),
                        "image/class/synset": text(path.parent.name.encode()),
                        "image/class/text": text(b"a photo"),
                        "image/object/bbox/xmin": tf.train.Feature(float_list=tf.train.FloatList(value=[0.5, 0.25])),
                    }
                    records.write(tf.train.Example(features=tf.train.Features(feature=features)).SerializeToString())


class Photos(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(),
            "label": tfds.features.ClassLabel(names=CLASSES),
            "coarse_label": tfds.features.ClassLabel(names=["even", "odd"]),
            "file_name": tfds.features.Text(),
        }
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), supervised_keys=("image", "label")
        )

    def _split_generators(self, dl_manager):
        return {split: self._generate_examples(split) for split in SPLITS}

    def _generate_examples(self, split):
        for number, (path, label) in enumerate(samples(split)):
            # As in TFDS's ImageNet, the test split has no labels.
            labels = (-1, -1) if split == "test" else (label, label % 2)
            yield number, {"image": str(path), "label": labels[0], "coarse_label": labels[1], "file_name": path.name}


write_webdataset(OUT / "webdataset")
write_as_the_imagenet_tools(OUT / "tensorflow")
write_as_the_imagenet_tools(OUT / "gzip", "GZIP")
write_as_the_imagenet_tools(OUT / "zlib", "ZLIB")
Photos(data_dir=OUT / "tfds").download_and_prepare(
    download_config=tfds.download.DownloadConfig(num_shards=SHARDS, try_download_gcs=False)
)
