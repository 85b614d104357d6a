"""MurmurHash2, by which Kafka's Java client picks a key's partition. _native/transcoder.pyx has a compiled version."""

PARTITIONER_SEED = 0x9747B28C
MULTIPLIER = 0x5BD1E995
MASK = 0xFFFFFFFF


def partition_of(key: bytes, partitions: int) -> int:
    return (murmur2(key, PARTITIONER_SEED) & 0x7FFFFFFF) % partitions


def murmur2(data: bytes, seed: int) -> int:
    digest = seed ^ len(data)
    tail_at = len(data) & ~3
    for at in range(0, tail_at, 4):
        word = int.from_bytes(data[at : at + 4], "little") * MULTIPLIER & MASK
        digest = (digest * MULTIPLIER ^ (word ^ word >> 24) * MULTIPLIER) & MASK
    if tail := data[tail_at:]:
        digest = (digest ^ int.from_bytes(tail, "little")) * MULTIPLIER & MASK
    digest = (digest ^ digest >> 13) * MULTIPLIER & MASK
    return digest ^ digest >> 15


def mixed(digest: int, part: int) -> int:
    """Joins two hashes into one, for the fingerprints of rows."""
    digest = (digest * MULTIPLIER + part + 1) & MASK
    return digest ^ digest >> 15
