"""The cube on disk: schema, blocks, ledger, reading and verifying."""
