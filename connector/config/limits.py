"""How large a config may be, so that reading any file takes little time and memory. docs/deploying.md lists these."""

FILE_BYTES_MAX = 4 << 20
DEPTH_MAX = 20
KEY_CHARACTERS_MAX = 1024  # YAML has the same limit, except for a key that follows `?`

# Aliases and references can multiply a small file, so these two count what it expands to.
VALUES_MAX = 120_000  # each key counts as one, since it takes as long to parse
CHARACTERS_MAX = 8 << 20
REFERENCED_CHARACTERS_MAX = 1 << 20  # in one file that `${file:PATH}` names

PATTERNS_MAX = 30_000  # exact names included
PATTERN_CHARACTERS_MAX = 10_000  # also with its counts written out, as `aaa` for `a{3}`
PATTERN_DEPTH_MAX = 100  # of groups within groups
PATTERN_INSTRUCTIONS_MAX = 500_000  # RE2's, for all patterns together
COMPARISONS_MAX = 1_000_000  # exact names times exclusions
