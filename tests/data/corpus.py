"""Made-up documents, and the files that hold them."""

import json
import random

WORDS = "the a cat dog sat ran on under mat tree café naïve ёж 日本 🙂 and, then. 42".split()  # noqa: SIM905


def make_documents(count=60, words=40, seed=0):
    rng = random.Random(seed)

    def line():
        return " ".join(rng.choices(WORDS, k=words // 2))

    return [f"{line()}\n\n{line()}" for _ in range(count)]


def as_text(documents):
    return "".join(f"{document}\n<|endoftext|>\n" for document in documents)


def as_json_lines(documents, field="text"):
    rows = ({"id": number, field: document} for number, document in enumerate(documents))
    return "".join(json.dumps(row, ensure_ascii=row["id"] % 2) + "\n" for row in rows)


def as_parquet(documents, field="text"):
    import pyarrow as pa
    import pyarrow.parquet as pq

    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"id": range(len(documents)), field: documents}), sink, 25)
    return sink.getvalue().to_pybytes()


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}
