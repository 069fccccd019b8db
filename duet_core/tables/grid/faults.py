"""Why a cell of a table is a gap."""

SOUND, EMPTY, INFINITE, ABSENT, DUPLICATE = range(5)
PHRASES = {
    EMPTY: "is empty",
    INFINITE: "is infinite or beyond float32",
    ABSENT: "has no row",
    DUPLICATE: "is given more than once",
}
