"""The Python side of the exchange simulator in `native/sim`: its structs, accounts, engines and replay."""
