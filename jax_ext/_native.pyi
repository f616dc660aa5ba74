FORMAT_VERSION: int
MAX_RANKS: int
TEAM_BARRIERS: int
SHARED_BYTES: int
OLDEST_NCCL: int
LAUNCH: dict[str, object]
COLLECTIVE: dict[str, object]
PACK: dict[str, object]

def loaded_nccl_version() -> int: ...
