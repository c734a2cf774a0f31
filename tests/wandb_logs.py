"""Read what an offline wandb run stored."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER, ENDS_A_RECORD = 32768, 7, (1, 4)


def records(path):
    data, offset, pending = path.read_bytes(), HEADER, b""
    while offset + HEADER <= len(data):
        if BLOCK - offset % BLOCK < HEADER:
            offset += BLOCK - offset % BLOCK
            continue
        _, size, kind = struct.unpack_from("<IHB", data, offset)
        offset += HEADER + size
        pending += data[offset - size : offset]
        if kind in ENDS_A_RECORD:
            yield Record.FromString(pending)
            pending = b""


def history(path):
    for record in records(path):
        if items := record.history.item:
            yield {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
