import zlib


def checksum(completions, **_):
    return [zlib.crc32(reply.encode()) % 4 / 3 for reply in completions]
