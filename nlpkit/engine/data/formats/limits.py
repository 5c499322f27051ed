"""Size limits on data. Each is far above real use, and is checked before memory is spent."""

TEXT_CHARACTERS = 1_000_000
LINE_CHARACTERS = 16_000_000
WHOLE_JSON_BYTES = 256_000_000
JSON_DEPTH = 100
WORKBOOK_BYTES = 1_000_000_000
