import io
import json

import numpy as np
import tokenizers
from tokenizers import models, pre_tokenizers, processors


def byte_ids(texts):
    return [token for text in texts for token in [*text.encode(), 256]]


def ids_of(prepared, paths=None):
    paths = prepared.paths if paths is None else paths
    return [each for path in paths for each in np.fromfile(path, prepared.dtype).tolist()]


def as_jsonl(texts):
    return "".join(json.dumps({"id": 1, "text": t}, ensure_ascii=False) + "\n" for t in texts)


def as_table(form, values, column="text", **options):
    import pyarrow
    from pyarrow import ipc, parquet

    table, sink = pyarrow.table({"id": range(len(values)), column: values}), io.BytesIO()
    if form == "parquet":
        parquet.write_table(table, sink, row_group_size=2, **options)
    else:
        with {"arrow": ipc.new_file, "stream": ipc.new_stream}[form](sink, table.schema) as writer:
            writer.write_table(table, 2)
    return sink.getvalue()


def word_tokenizer(path, special=("<s>", "<|endoftext|>"), words=("red", "fox", "runs"), adds=None):
    """The special tokens have the first ids, then the words, then `?` for all else."""
    vocabulary = {token: number for number, token in enumerate([*special, *words, "?"])}
    backend = tokenizers.Tokenizer(models.WordLevel(vocabulary, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(list(special))
    if adds:
        ids = [(token, vocabulary[token]) for token in special]
        backend.post_processor = processors.TemplateProcessing(adds, special_tokens=ids)
    path.parent.mkdir(parents=True, exist_ok=True)
    backend.save(str(path))
    return str(path)
